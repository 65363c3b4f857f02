"""Proof that training matches serving: logged requests, computed again by backfill."""

from fulmen.jobs.verify.period import Period
from fulmen.jobs.verify.report import VerifyReport
from fulmen.jobs.verify.run import verify

__all__ = ["Period", "VerifyReport", "verify"]
