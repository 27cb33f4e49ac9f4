"""What a domain's `sampler` is. Libraries read it to translate a space for another optimiser; nothing draws with it."""

from dataclasses import dataclass

__all__ = ["LogUniform", "Normal", "Quantized", "Sampler", "Uniform"]


class Sampler:
    pass


class Uniform(Sampler):
    pass


class LogUniform(Sampler):
    pass


@dataclass
class Normal(Sampler):
    mean: float
    sd: float


@dataclass
class Quantized(Sampler):
    sampler: Sampler
    q: float

    def get_sampler(self) -> Sampler:
        return self.sampler


class UniformFloat(Uniform):
    pass


class UniformInteger(Uniform):
    pass


class UniformCategory(Uniform):
    pass


class LogUniformFloat(LogUniform):
    pass


class LogUniformInteger(LogUniform):
    pass
