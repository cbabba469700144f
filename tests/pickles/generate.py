"""Write a fixture for tests/pickles/test_pickles.py with the fastloss release on `PYTHONPATH`.

    PYTHONPATH=path/to/release python tests/pickles/generate.py OUTPUT.pt

The fixture maps a name to (object, inputs, output of that release). Never regenerate an existing fixture.
"""

import sys

import torch

import fastloss
from fastloss import ordinal, rules


def main(output_path):
    torch.manual_seed(0)
    rule_list = [rules.Excludes(0, [1]), rules.Requires(1, [2, 3], support=5), rules.AtMostOne([2, 3])]
    rule_list.append(rules.AtLeastOne([2, 3], unless=0))
    if hasattr(rules, "ExactlyOne"):  # added in 0.2.0
        rule_list += [rules.ExactlyOne([0, 1]), rules.AtMost(2, range(4)), rules.Implies([1, "~2"], [3])]
    rule_set = rules.Rules(list("abcd"), rule_list)
    logits, labels = torch.randn(6, 4), torch.randint(5, (6,))
    targets = rule_set.decode(torch.randn(6, 4))
    modules = {
        "LCPLoss": (fastloss.LCPLoss(rule_set, lam=0.7, pos_weight=torch.rand(4), focal_gamma=1), (logits, targets)),
        "OrdinalLoss": (fastloss.OrdinalLoss(task_weights=torch.rand(4), reduction="none"), (logits, labels)),
        "CornLoss": (fastloss.CornLoss(cost=torch.rand(5, 5), ignore_index=2), (logits, labels)),
        "CoralLayer": (fastloss.CoralLayer(4, 5), (logits,)),
    }
    fixture = {name: (module, inputs, module(*inputs).detach()) for name, (module, inputs) in modules.items()}
    fixture["Rules"] = rule_set, (logits,), rule_set.decode(logits)
    fixture["rules.Metrics"] = rule_set.metrics(logits > 0, targets), (logits > 0, targets), None
    fixture["ordinal.Metrics"] = ordinal.metrics(labels.flip(0), labels), (labels.flip(0), labels), None
    if hasattr(fastloss, "audit"):  # added in 0.2.0
        labels = torch.arange(60) % 6
        embeddings = torch.eye(8)[labels % 5] + 0.05 * torch.randn(60, 8)  # class 5 duplicates class 0
        labels[1] = 2
        fixture["AuditReport"] = fastloss.audit(embeddings, labels), (embeddings, labels), None
    torch.save(fixture, output_path)


if __name__ == "__main__":
    main(sys.argv[1])
