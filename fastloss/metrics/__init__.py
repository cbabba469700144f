"""Recognition metrics on cosines: verification, retrieval and open-set identification, in bounded memory."""

from fastloss.metrics.identification import IdentificationResult, evaluate_identification
from fastloss.metrics.retrieval import RetrievalResult, evaluate_retrieval
from fastloss.metrics.roc import RocCurve, VerificationResult
from fastloss.metrics.verification import evaluate_pairs, evaluate_verification

__all__ = [
    "IdentificationResult",
    "RetrievalResult",
    "RocCurve",
    "VerificationResult",
    "evaluate_identification",
    "evaluate_pairs",
    "evaluate_retrieval",
    "evaluate_verification",
]
