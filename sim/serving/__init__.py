"""Pools of replicas behind a router, fed by a workload."""
