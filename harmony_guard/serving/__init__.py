"""What every host does with a request. Nothing here imports a host.

TurnRequest --plan--> Plan --(the host generates)--> TurnReader --> Report
"""
