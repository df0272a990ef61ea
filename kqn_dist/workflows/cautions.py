"""How far to trust the figure that a search gives."""

from kqn_dist.workflows.search_results import Findings

_FEW_STUDENTS = 30
_WIDE_INTERVAL = 0.1
_AS_GOOD = 0.002  # of AUC: about what another seed changes


def cautions(findings: Findings, valid_students: int) -> list[str]:
    found, auc = [], findings.valid_auc or 0.0
    low, high = (findings.valid or {}).get("auc_interval") or (0.0, 1.0)
    if valid_students < _FEW_STUDENTS or high - low > _WIDE_INTERVAL:
        found.append(
            f"Too few validation students ({valid_students:,}) to trust the AUC, or the choice of settings "
            "and epoch that rests on it. Train on more students before you rely on this model."
        )
    rivals = {name: aucs["valid_auc"] or 0.0 for name, aucs in findings.baselines.items()}
    if rivals and rivals[best := max(rivals, key=rivals.__getitem__)] >= auc - _AS_GOOD:
        found.append(
            f"The baseline {best} is as good or better on the validation students "
            f"({rivals[best]:.4f} against {auc:.4f}), so this model is not shown to add anything."
        )
    if findings.best_epoch == findings.best["epochs"]:
        found.append(
            f"The best epoch was the last ({findings.best_epoch}), so the model may still have been "
            f"improving. Try --set epochs={2 * findings.best_epoch}."
        )
    return found
