"""Recovers Python loops over tokens while they are traced."""
