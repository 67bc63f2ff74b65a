"""What people see of plans, rules and reshards."""
