"""Clears what a run leaves in its process, so that no test passes or fails because of the one before it."""

import gin

from mtflms.runtime import journal


def forget_other_runs():
    gin.clear_config()
    journal._early_findings.clear()
    journal._latest = journal._training = None
