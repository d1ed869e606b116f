"""A distillation loss: how far a student's predictions are from its teacher's.

tvmops check examples/distillation.py:distillation
tvmops bench examples/distillation.py:distillation --shape 512x50257
"""

import tvmops
from tvmops import te


def log_softmax(x, temperature):
    j, k = te.reduce_axis((0, x.shape[1])), te.reduce_axis((0, x.shape[1]))
    z = te.compute(x.shape, lambda r, c: x[r, c] * (1 / temperature))
    peak = te.compute(x.shape[:1], lambda r: te.max(z[r, j], axis=j))
    total = te.compute(x.shape[:1], lambda r: te.sum(te.exp(z[r, k] - peak[r]), axis=k))
    return te.compute(x.shape, lambda r, c: z[r, c] - peak[r] - te.log(total[r]))


@tvmops.operator(student="*rows classes", teacher="*rows classes")
def distillation(student, teacher, *, temperature=2.0):
    """temperature**2 * KL(softmax(teacher / temperature) || softmax(student / temperature))."""
    log_p, log_q = log_softmax(teacher, temperature), log_softmax(student, temperature)
    k = te.reduce_axis((0, student.shape[1]))

    def term(r):
        p = te.exp(log_p[r, k])
        return te.if_then_else(p == 0, 0, p * (log_p[r, k] - log_q[r, k]))  # A masked class adds 0.

    divergence = te.compute(student.shape[:1], lambda r: te.sum(term(r), axis=k))
    return te.compute(divergence.shape, lambda r: divergence[r] * temperature * temperature)


@distillation.peer("torch")
def in_torch(torch, student, teacher, *, temperature):
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    terms = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True)
    return terms.sum(-1) * temperature**2


@distillation.peer("jax")
def in_jax(jax, student, teacher, *, temperature):
    log_q, log_p = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    return (jax.numpy.exp(log_p) * (log_p - log_q)).sum(-1) * temperature**2
