def grouped(x):
    pass


def read_runs(x):
    pass


def as_markdown(x):
    pass
