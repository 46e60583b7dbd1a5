def report(a):
    pass
