"""Recording a real run."""
