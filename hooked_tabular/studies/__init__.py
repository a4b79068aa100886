"""Published experiments, written with the public interface."""
