"""Satisfiability, implication and optimization over a `LinearSystem`, with SciPy's integer solver (HiGHS)."""

import functools
import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastloss.rules.inequalities import LinearSystem

SATISFIABILITY_TIMEOUT = 30.0  # seconds
IN_PROCESS_TIMEOUT = 2.0  # seconds; HiGHS ignores Ctrl-C, so a slower problem is restarted in a subprocess
_MAX_GREEDY_STEPS = 32
_OPTIMAL, _TIMED_OUT, _INFEASIBLE = 0, 1, 2  # status codes of scipy.optimize.milp
_SUBPROCESS_SCRIPT = """
import os, pickle, sys
with os.fdopen(os.dup(1), "wb") as result_pipe:
    os.dup2(2, 1)  # redirect the solver's output to stderr
    pickle.dump(pickle.load(sys.stdin.buffer)(), result_pipe)
"""


def _run_in_subprocess(function: Callable[[], Any], timeout: float) -> Any:
    """Return the result of a picklable `function`. The subprocess is killed after `timeout` seconds, or on Ctrl-C."""
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-c", _SUBPROCESS_SCRIPT],
            input=pickle.dumps(function),
            capture_output=True,
            timeout=timeout if timeout < 1e6 else None,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if process.returncode:
        raise RuntimeError(f"the integer solver's process failed: {process.stderr.decode(errors='replace')[-1000:]}")
    return pickle.loads(process.stdout)


def _minimize_cost(costs: np.ndarray, system: LinearSystem, timeout: float, **solver_options: float) -> Any:
    """Minimize costs @ x over the binary rows x that satisfy `system`. Raise TimeoutError after `timeout` seconds."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    deadline = time.monotonic() + timeout
    problem = functools.partial(
        milp, costs, bounds=Bounds(0, 1), constraints=LinearConstraint(system.matrix, ub=system.bounds)
    )

    def bind_options(is_integer: bool, max_seconds: float) -> Callable[[], Any]:
        time_limit = max(0.0, min(max_seconds, deadline - time.monotonic()))
        options = {"presolve": is_integer, "time_limit": time_limit, **solver_options}
        return functools.partial(problem, integrality=int(is_integer), options=options)

    def run_solver(is_integer: bool) -> Any:
        result = bind_options(is_integer, IN_PROCESS_TIMEOUT)()
        if result.status == _TIMED_OUT and (remaining_seconds := deadline - time.monotonic()) > 0:
            result = _run_in_subprocess(bind_options(is_integer, math.inf), remaining_seconds)
        if result.status == _TIMED_OUT:
            raise TimeoutError
        return result

    # The linear relaxation is about 30 times faster, and is conclusive if it is infeasible or its optimum is integral.
    result = run_solver(is_integer=False)
    if result.status == _INFEASIBLE or (result.status == _OPTIMAL and np.abs(result.x - result.x.round()).max() < 1e-9):
        return result
    result = run_solver(is_integer=True)
    if result.status not in (_OPTIMAL, _INFEASIBLE):
        raise RuntimeError(f"the integer solver failed: {result.message}")
    return result


def _has_greedy_solution(system: LinearSystem) -> bool:
    """Start from all zeros and set one attribute per violated inequality. Success avoids importing scipy.optimize."""
    matrix, row = system.matrix, np.zeros(system.matrix.shape[1])
    for _ in range(_MAX_GREEDY_STEPS):
        violated = np.flatnonzero(matrix @ row > system.bounds)
        if not len(violated):
            return True
        entries = slice(matrix.indptr[violated[0]], matrix.indptr[violated[0] + 1])
        columns = matrix.indices[entries]
        candidates = columns[(matrix.data[entries] < 0) & (row[columns] == 0)]
        if not len(candidates):
            break
        row[candidates[0]] = 1
    return False


def is_satisfiable(system: LinearSystem) -> bool:
    if _has_greedy_solution(system):
        return True
    try:
        result = _minimize_cost(np.zeros(system.matrix.shape[1]), system, SATISFIABILITY_TIMEOUT)
    except TimeoutError:
        raise ValueError(
            f"could not decide in {SATISFIABILITY_TIMEOUT:g} s whether any row satisfies these rules"
        ) from None
    return bool(result.status == _OPTIMAL)


def find_minimal_conflict(system: LinearSystem, rule_indices: Sequence[int]) -> list[int]:
    """Return a minimal unsatisfiable subset of the rules of an unsatisfiable `system` (Junker's QuickXplain).

    `rule_indices` gives the rule that each inequality came from.
    """

    def search_conflict(background: list[int], candidates: list[int], background_changed: bool) -> list[int]:
        if background_changed:
            background_system = system.select_inequalities(np.flatnonzero(np.isin(rule_indices, background)))
            if not is_satisfiable(background_system):
                return []
        if len(candidates) == 1:
            return candidates
        left, right = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        right_conflict = search_conflict(background + left, right, True)
        return search_conflict(background + right_conflict, left, bool(right_conflict)) + right_conflict

    return search_conflict([], sorted(set(rule_indices)), False)


def is_implied(system: LinearSystem, index: int, premise_indices: list[int]) -> bool:
    """Return whether every row that satisfies the inequalities `premise_indices` also satisfies inequality `index`."""
    matrix, bounds = system.select_inequalities([*premise_indices, index])
    # Negate the last inequality: a @ x <= b becomes -a @ x <= -b - 1.
    matrix.data[matrix.indptr[-2] :] *= -1
    bounds[-1] = -bounds[-1] - 1
    return not is_satisfiable(LinearSystem(matrix, bounds))


def find_best_row(system: LinearSystem, scores: np.ndarray, time_limit: float) -> np.ndarray:
    """Return the valid row with the largest sum of `scores`."""
    is_positive = scores > 0
    if (system.matrix @ is_positive <= system.bounds).all():
        return is_positive
    # The solver's tolerances are absolute, about 1e-6. After scaling, that is 1e-13 of the largest score.
    costs = -scores * (1e7 / (np.abs(scores).max() or 1))
    try:
        return _minimize_cost(costs, system, time_limit, mip_rel_gap=0).x > 0.5
    except TimeoutError:
        raise TimeoutError(
            f"the integer solver did not find a row's best values for {len(scores):,} connected attributes in "
            f"{time_limit:g} s; increase time_limit, write exclusions as groups instead of pairs, or use compensate()"
        ) from None
