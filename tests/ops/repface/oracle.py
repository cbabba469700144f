"""RepFace one sample at a time in float64, written from docs/repface.md. It uses none of the package's code.

The symbols are those of that page: y is the label, n the nearest negative, c_y and c_n their cosines, mu the mean
auxiliary cosine, eta = mu + alpha, and u the mean of c_y - mu over the top-1 samples.
"""

import math
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F

FAST_MOMENTUM, SLOW_MOMENTUM = 0.1, 0.02


class Sample(NamedTuple):
    batch_index: int
    y: int
    n: int
    c_y: float
    c_n: float
    gap: float  # c_n - c_y


class Decision(NamedTuple):
    noise_probability: float
    weight: float
    is_relabeled: bool
    is_correctable: bool


def clamp(value, low, high):
    return min(max(value, low), high)


class Oracle:
    """Reads the options of `head`, and keeps its own running state."""

    def __init__(self, head):
        self.head, self.calls, self.top1_rate, self.correcting = head, 0, 0.0, False
        self.progress = 0.0 if head.adaptive else 1.0
        self.class_rates = [[0.0, 0.0] for _ in range(head.num_classes)]  # above-threshold rate, top-1 rate
        self.bank = {}  # index -> label, running gap, {class: score}
        self.averages = defaultdict(lambda: (0.0, 0.0))  # (name, momentum) -> numerator, denominator

    def apply_margin(self, cosine):
        m = self.head.margin.m
        is_monotonic = math.acos(cosine.item()) <= math.pi - m
        arcface = torch.cos(torch.acos(cosine) + m) if is_monotonic else cosine - m * math.sin(m)
        return cosine + (0.4 + 0.6 * self.progress) * (arcface - cosine)

    def compute_scale(self):
        initial_scale = min(self.head.scale, 2 * math.log(self.head.num_classes))
        return initial_scale + self.progress * (self.head.scale - initial_scale)

    def get_estimate(self, name, momentum=SLOW_MOMENTUM):
        numerator, denominator = self.averages[name, momentum]
        return numerator / denominator if denominator else 0.0

    def extrapolate_rate(self, name):
        """Return the fast estimate, extrapolated downward if it is below the slow one."""
        fast = self.get_estimate(name, FAST_MOMENTUM)
        return clamp(fast - max(self.get_estimate(name) - fast, 0), 0, 0.8)

    def compute_trust(self):
        if not self.head.adaptive or self.head.tau is not None:
            return 0
        uniform_rate, flagged_rate, flip_rate = (
            self.get_estimate(name, FAST_MOMENTUM) for name in ("uniform_noise_rate", "flagged_rate", "flip_rate")
        )
        return clamp((0.25 - max(uniform_rate, flagged_rate) - 2 * flip_rate) / 0.15, 0, 1)

    def estimate_noise_rate(self):
        return min(1, max(self.get_estimate("uniform_noise_rate"), self.get_estimate("flagged_rate")))

    def record_sample(self, index, sample):
        top_class, score = sample.n if sample.gap > 0 else sample.y, max(sample.c_y, sample.c_n, 1e-6)
        recorded_label, running_gap, scores = self.bank.get(index, (None, None, None))
        if recorded_label != sample.y:
            running_gap, scores = sample.gap, {}
        if top_class in scores:
            score = 0.9 * score + 0.1 * scores[top_class]
        elif len(scores) == self.head.bank_slots:
            del scores[min(scores, key=scores.get)]
        self.bank[index] = sample.y, (running_gap + sample.gap) / 2, scores | {top_class: score}

    def apply_fixed_rule(self, sample, eta):
        tau = 0.2 if self.head.tau is None else self.head.tau
        is_protected = self.head.protect_classes and self.class_rates[sample.y][self.correcting] <= 0.15
        noise_probability = (sample.gap > tau) / (1 + math.exp(-10 * sample.gap))
        if self.correcting:
            return Decision(noise_probability, 1, not is_protected and sample.gap > tau, not is_protected)
        return Decision(noise_probability, is_protected or sample.c_y > eta, False, False)

    def apply_adaptive_rule(self, sample, eta, mu, u, running_gap):
        confidence = max(self.progress, clamp((self.get_estimate("agreement") - 0.5) / 0.3, 0, 1))
        uniform_rate = self.extrapolate_rate("uniform_noise_rate")
        uniform_odds = uniform_rate / (1 - uniform_rate) + 0.005
        odds = uniform_odds + 8 * confidence * self.extrapolate_rate("similar_noise_rate")
        if self.head.tau is None:
            top1_gap = clamp(1 - self.get_estimate("negative_cosine", FAST_MOMENTUM) / u, 0.12, 0.5)
            gap_scale = u * (1 - (1 - top1_gap / 0.5) * clamp((odds - uniform_odds - 0.2) / 0.7, 0, 1))
            tau = gap_scale * max(0.2 - 0.16 * math.log(odds), 0.27)
            tau += 0.4 * uniform_odds / odds * max(sample.c_n - mu - 0.6 * u, 0)
            max_gap = max(sample.gap, running_gap, mu + 0.6 * u - sample.c_y)
            noise_probability = clamp(0.5 + (max_gap - tau) / (0.3 * gap_scale), 0, 1) if max_gap > 0 else 0
        else:
            noise_probability = float(sample.gap > self.head.tau)
        above_threshold_rate, class_top1_rate = self.class_rates[sample.y]
        is_class_learned = class_top1_rate > 0.5 * self.top1_rate * above_threshold_rate
        if self.correcting and (not self.head.protect_classes or is_class_learned):
            relabel_threshold = mu + u * (1.1 - 0.4 * self.get_estimate("flip_rate") + 1 - confidence)
            is_relabeled = sample.c_n > relabel_threshold and noise_probability > 0 and sample.gap > 0
            return Decision(noise_probability, 1 if is_relabeled else 1 - noise_probability, is_relabeled, True)
        is_cleaned = sample.c_y <= eta and (not self.head.protect_classes or above_threshold_rate > 0.15)
        is_outlier = sample.c_y < mu + 0.5 * u
        weight = 1 - min(odds, 1) * max(is_cleaned, 0.85 * noise_probability * is_outlier)
        return Decision(noise_probability, weight, False, False)

    def compute_sample_loss(self, cosines, sample, relabel_fraction, soft_scores, trust):
        """`soft_scores` maps classes to unnormalized soft targets. It is empty unless the sample is ambiguous."""
        y, n, k, mining = sample.y, sample.n, relabel_fraction, self.head.mining
        margin_cosine, mined_cosines = self.apply_margin(cosines[y]), cosines
        if self.correcting and mining is not None:
            mined_cosines = torch.where(cosines > margin_cosine, mining.t * cosines + mining.t - 1, cosines)
        logits, targets = mined_cosines.clone(), torch.zeros_like(cosines)
        logits[y] = (1 - k) * margin_cosine + k * mined_cosines[y]
        logits[n] = k * self.apply_margin(cosines[n]) + (1 - k) * mined_cosines[n]
        beta = self.head.beta + trust * (1 - self.head.beta)
        targets[y], targets[n] = beta if soft_scores else 1 - k, k
        for soft_class, score in soft_scores.items():
            targets[soft_class] += (1 - beta) * score / sum(soft_scores.values())
        scale = self.compute_scale()
        return self.head.scale / scale * (torch.logsumexp(scale * logits, 0) - (targets * scale * logits).sum())

    def __call__(self, embeddings, weight, labels, indices, auxiliary_cosines):
        """Return the mean loss, and (kept, category) for each sample that is not ignored."""
        head, samples = self.head, []
        cosines = F.normalize(embeddings) @ F.normalize(weight).T
        for batch_index, y in enumerate(labels.tolist()):
            if y != -100:
                row = cosines[batch_index].tolist()
                n = max((j for j in range(len(row)) if j != y), key=row.__getitem__)
                samples.append(Sample(batch_index, y, n, row[y], row[n], row[n] - row[y]))
        has_learned = self.top1_rate > 0.04 + 0.16 * self.progress + 0.8 / head.num_classes
        if head.correction_start is not None:
            self.correcting |= has_learned if head.correction_start == "auto" else self.calls >= head.correction_start
        uses_bank = self.correcting and indices is not None
        if uses_bank:  # of a repeated index, only the last sample is recorded
            for index, sample in {indices[sample.batch_index].item(): sample for sample in samples}.items():
                self.record_sample(index, sample)

        mu = sum(auxiliary_cosines) / len(auxiliary_cosines)
        median = statistics.median_low(auxiliary_cosines[:32])
        eta, u = mu + head.alpha, max(self.get_estimate("top1_cosine", FAST_MOMENTUM) or 0.5, 0.05)
        total_loss, outputs, observations = 0, [], defaultdict(list)
        for sample in samples:
            running_gap, scores = sample.gap, {sample.n: 1}
            if uses_bank:
                _, running_gap, scores = self.bank[indices[sample.batch_index].item()]
            if head.adaptive:
                decision = self.apply_adaptive_rule(sample, eta, mu, u, running_gap)
            else:
                decision = self.apply_fixed_rule(sample, eta)
            noise_probability, sample_weight, is_relabeled, is_correctable = decision
            kept_weight = sample_weight if self.correcting else sample_weight * (1 - noise_probability)
            is_near_class = max(sample.c_y, sample.c_n) > mu + 0.98 * u
            trust = 0 if is_near_class else self.compute_trust()
            sample_weight = max(sample_weight, trust)
            is_ambiguous = is_correctable and sample.gap > 0 and not is_relabeled and sample_weight > 0
            total_loss = total_loss + sample_weight * self.compute_sample_loss(
                cosines[sample.batch_index],
                sample,
                noise_probability * is_relabeled,
                scores if is_ambiguous else {},
                trust,
            )
            outputs.append((sample_weight > 0, is_ambiguous + 2 * is_relabeled))

            is_below_median, is_top1 = sample.c_y < median, sample.gap <= 0
            is_flipped = is_near_class and sample.gap > 0.15 * u
            observations["uniform_noise_rate"].append((2 * is_below_median, 1))
            observations["similar_noise_rate"].append((is_flipped * (1 - 2 * is_below_median), is_near_class))
            observations["flip_rate"].append((is_flipped, is_near_class))
            observations["top1_cosine"].append((is_top1 * (sample.c_y - mu), is_top1))
            observations["negative_cosine"].append((is_top1 * (sample.c_n - mu), is_top1))
            observations["chance_cosine"].append((mu, 1))
            observations["agreement"].append((kept_weight * (is_top1 or is_relabeled), kept_weight))
            observations["flagged_rate"].append((noise_probability > 0, 1))
        self.update_state(samples, eta, has_learned, observations)
        return total_loss / len(samples), outputs

    def update_state(self, samples, eta, has_learned, observations):
        """`observations` maps each estimate's name to a (numerator, denominator) pair for each sample."""
        self.calls += 1
        top1_gap = self.get_estimate("top1_cosine") - self.get_estimate("negative_cosine")
        target_progress = (top1_gap / min(self.head.margin.m, 0.5) - 0.2) / 0.5 * (has_learned or self.correcting)
        self.progress = min(1, max(self.progress + has_learned * 1e-4, target_progress))
        self.top1_rate = 0.99 * self.top1_rate + 0.01 * sum(sample.gap <= 0 for sample in samples) / len(samples)
        for y in {sample.y for sample in samples}:
            flags = [(sample.c_y > eta, sample.gap <= 0) for sample in samples if sample.y == y]
            for index, column in enumerate(zip(*flags, strict=True)):
                batch_rate = sum(column) / len(column)
                self.class_rates[y][index] += (1 - 0.9 ** len(column)) * (batch_rate - self.class_rates[y][index])
        for name, pairs in observations.items():
            means = [sum(column) / len(samples) for column in zip(*pairs, strict=True)]
            for momentum in (FAST_MOMENTUM, SLOW_MOMENTUM):
                averages, rate = self.averages[name, momentum], momentum * min(1, len(samples) / 128) ** 0.5
                self.averages[name, momentum] = [
                    (1 - rate) * average + rate * mean for average, mean in zip(averages, means, strict=True)
                ]

    def find_suspects(self):
        """Return (index, label, suggested class) for each suspect, by descending running gap."""
        min_gap, min_cosine = 0.2, 0
        if self.head.adaptive:
            u, negative_cosine = self.get_estimate("top1_cosine"), self.get_estimate("negative_cosine")
            noise_rate = self.estimate_noise_rate()
            min_gap = u * max(0.4 - 2 * noise_rate, 0.2)
            fraction = max(0.8 - 0.5 * self.get_estimate("flip_rate") / noise_rate, 0.3)
            min_cosine = self.get_estimate("chance_cosine") + negative_cosine + (u - negative_cosine) * fraction
        min_gap = min_gap if self.head.tau is None else self.head.tau
        sizes = Counter(y for y, _, _ in self.bank.values())
        supports = Counter(y for y, gap, _ in self.bank.values() if gap <= 0)
        suspects = []
        for index, (y, gap, scores) in self.bank.items():
            suggested = max((j for j in scores if j != y and scores[j] > min_cosine), key=scores.get, default=-1)
            is_listed = gap > min_gap
            if self.head.adaptive and self.head.tau is None:
                shift = u * clamp(0.3 * math.log(sizes[y] / (1.5 * statistics.mean(sizes.values()))), 0, 0.45)
                is_listed = gap > min_gap + shift and sizes[y] > 1 and max(supports[y], supports[suggested]) >= 2
            if is_listed:
                suspects.append((-gap, index, y, suggested))
        return [suspect[1:] for suspect in sorted(suspects)]
