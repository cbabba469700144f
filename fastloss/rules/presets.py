"""The rules of Wu et al., "Logical Consistency and Greater Descriptive Power for Facial Hair Attribute Learning"."""

from fastloss.rules.kinds import AtLeastOne, AtMostOne, Excludes, Requires

# Spelled as in the dataset's label files, including the typo "Bread".
FH37K_NAMES = (
    *("Clean_shaven", "Chin_area", "Side_to_side", "Beard_area-Info_not_vis"),
    *("5_o_clock_shadow", "Short", "Medium", "Long", "Bread_length-Info_not_vis"),
    *("Mustache-None", "Isolated", "Mustache-Connected_to_beard", "Mustache-Info_not_vis"),
    *("Sideburns-None", "Sideburns_present", "Sideburns-Connected_to_beard", "Sideburns-Info_not_vis"),
    *("False", "Top_only", "Top_and_sides", "Sides_only", "Bald-Info_not_vis"),
)
_AREA, _LENGTH, _MUSTACHE, _SIDEBURNS, _BALD = range(4), range(4, 9), range(9, 13), range(13, 17), range(17, 22)
FH37K_RULES = (
    Excludes(0, [1, 2, *_LENGTH, 11, 15]),
    Excludes(1, [2, 15]),
    Excludes(14, [19, 20]),
    Excludes(15, [19, 20]),
    AtMostOne(_LENGTH[:-1]),  # a partly hidden beard may have "not visible" as well as an area or a length
    AtMostOne(_MUSTACHE),
    AtMostOne(_SIDEBURNS),
    AtMostOne(_BALD),
    Requires(1, _LENGTH),
    Requires(2, _LENGTH),
    Requires(11, [1, 2]),
    Requires(15, [2]),
    AtLeastOne(_AREA),
    AtLeastOne(_LENGTH, unless=0),
    AtLeastOne(_MUSTACHE),
    AtLeastOne(_SIDEBURNS),
    AtLeastOne(_BALD),
)

CELEBA_NAMES = (
    *("5_o_Clock_Shadow", "Arched_Eyebrows", "Attractive", "Bags_Under_Eyes", "Bald", "Bangs", "Big_Lips", "Big_Nose"),
    *("Black_Hair", "Blond_Hair", "Blurry", "Brown_Hair", "Bushy_Eyebrows", "Chubby", "Double_Chin", "Eyeglasses"),
    *("Goatee", "Gray_Hair", "Heavy_Makeup", "High_Cheekbones", "Male", "Mouth_Slightly_Open", "Mustache"),
    *("Narrow_Eyes", "No_Beard", "Oval_Face", "Pale_Skin", "Pointy_Nose", "Receding_Hairline", "Rosy_Cheeks"),
    *("Sideburns", "Smiling", "Straight_Hair", "Wavy_Hair", "Wearing_Earrings", "Wearing_Hat", "Wearing_Lipstick"),
    *("Wearing_Necklace", "Wearing_Necktie", "Young"),
)
_FACIAL_HAIR = ("5_o_Clock_Shadow", "Goatee", "Mustache")
CELEBA_RULES = (
    Excludes("No_Beard", _FACIAL_HAIR),
    Excludes("Bangs", ["Receding_Hairline"]),
    Excludes("Bald", ["Bangs", "Receding_Hairline", "Wearing_Hat"]),
    Excludes("~Male", _FACIAL_HAIR),
    Requires("~Male", ["No_Beard"]),
)
