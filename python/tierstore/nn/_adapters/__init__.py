"""What is particular to each library of models. The runtime imports none of it."""
