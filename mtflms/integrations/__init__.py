"""Thin adapters for Estimator, Session, Mesh TF and T5. No planning logic lives here."""
