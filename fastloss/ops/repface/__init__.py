"""RepFace: the rule that drops and relabels samples, and its memory bank. docs/repface.md has the formulas."""
