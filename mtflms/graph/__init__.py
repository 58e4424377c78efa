"""Reads a tf.Graph into a Program, applies a Plan, measures the cards and reads what really ran."""
