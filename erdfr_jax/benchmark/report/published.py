"""Published accuracies on the standard protocols. None of these was measured here."""

# Liu et al., ECCV 2022. The authors' code keeps the steps that score best on the test images.
PAPER_BY_SESSION = {
    "cifar100": (74.40, 70.20, 66.54, 62.51, 59.71, 56.58, 54.52, 52.39, 50.14),
    "mini_imagenet": (71.84, 67.12, 63.21, 59.77, 57.01, 53.95, 51.55, 49.52, 48.21),
    "cub200": (75.90, 72.14, 68.64, 63.76, 62.58, 59.11, 57.82, 55.89, 54.92, 53.58, 52.39),
}

# First, last and average accuracy, from the methods' repositories and later papers' tables.
SUMMARIES = {
    "cifar100": {
        "ERDFR": (74.40, 50.14, 60.77),
        "CEC": (73.07, 49.14, 59.53),
        "SAVC": (78.77, 53.12, 63.63),
        "MoTiC": (76.85, 54.55, 64.31),
        "NC-FSCIL, ResNet-12": (82.52, 56.11, 67.50),
        "Mamba-FSCIL, ResNet-12": (82.80, 57.51, 68.14),
    },
    "mini_imagenet": {
        "ERDFR": (71.84, 48.21, 58.02),
        "CEC": (72.00, 47.63, 57.75),
        "SAVC": (81.12, 57.11, 67.05),
        "MoTiC": (81.27, 57.70, 67.68),
        "NC-FSCIL, ResNet-12": (84.02, 58.31, 67.82),
        "Mamba-FSCIL, ResNet-12": (84.93, 59.36, 69.81),
    },
    "cub200": {
        "ERDFR": (75.90, 52.39, 61.52),
        "CEC": (75.85, 52.28, 61.33),
        "SAVC": (81.85, 62.50, 69.35),
        "MoTiC": (81.35, 65.27, 70.79),
        "NC-FSCIL": (80.45, 59.44, 67.28),
        "Mamba-FSCIL": (80.90, 61.65, 68.13),
    },
}
