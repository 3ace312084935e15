"""The passes that turn a model's layers into a plan. Only ``precision`` changes its layers."""
