"""What happens over time. It asks the estimators for costs and knows no FLOPs."""
