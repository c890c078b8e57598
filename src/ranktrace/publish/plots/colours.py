"""Colours that stay apart for colour-blind readers.

All are literals: the leak scan takes only what is in the package's source for our own words.
"""

INK = "#1c2430"
MUTED = "#5b6675"
RULE = "#dde2e8"
PAPER = "#ffffff"
FAINT = "#f3f5f8"
GREY = "#b4bcc6"

# Okabe and Ito's palette.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
VERMILION = "#d55e00"
YELLOW = "#f0e442"

SERIES = (BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, INK)
# One hue, so that lightness alone gives the order.
RAMP = ("#e9f1f9", "#c9def1", "#9cc4e4", "#68a4d4", "#3b80bd", "#1d5a9b", "#0b3269")
