"""Return and advantage estimators: as modules here, and as functions in `functional`."""

from canter.objectives.value.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

__all__ = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]
