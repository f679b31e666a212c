"""The heap as it is now: %leakwhy, and the panel's drill-down."""
