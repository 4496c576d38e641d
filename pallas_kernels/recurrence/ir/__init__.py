"""The compiler's one intermediate representation: a `Program`, whose body is a graph of `Node`s."""
