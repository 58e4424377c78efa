"""Gives a Mesh TF model a mesh that suits the cards."""
