"""An LSTM or GRU in Triton, with the time loop inside the kernel and a program for each student.

A step is too small to be worth a launch, or even a read of the weights, so a program keeps those in its
registers. It is written in Gluon, Triton's dialect with explicit layouts: with the layouts that Triton
chooses, a step has 30 barriers and not 2.

The state size is `hidden`, and `size` is that rounded up to a power of two, with zeros. The tape has six
blocks a response: h before it, and then i, f, g, o and c before it for an LSTM, or r, z, n and the recurrent
part of n for a GRU.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import constexpr

TAPE_BLOCKS = constexpr(6)


@gluon.jit
def _matrices(weights, gates: constexpr, size: constexpr, lanes: constexpr):
    """Each gate's [outputs, inputs], an output to `lanes` neighbouring threads, and the outputs' numbers."""
    layout: constexpr = gl.BlockedLayout([1, 4], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0])
    outputs, inputs = (
        gl.arange(0, size, gl.SliceLayout(1, layout)),
        gl.arange(0, size, gl.SliceLayout(0, layout)),
    )
    matrices = ()
    for gate in gl.static_range(gates):
        matrices += (gl.load(weights + (gate * size + outputs[:, None]) * size + inputs[None, :]),)
    return matrices, outputs


@gluon.jit
def _publish(vector):
    """Put a vector of outputs where every thread can read it."""
    return gl.allocate_shared_memory(gl.float32, vector.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]), vector)


@gluon.jit
def _as_inputs(published, matrix):
    return published.load(gl.SliceLayout(0, matrix.type.layout))[None, :]


@gluon.jit
def _sigmoid(x):
    return 1 / (1 + gl.exp(-x))


@gluon.jit
def _tanh(x):
    return 2 * _sigmoid(2 * x) - 1


@gluon.jit
def _load(row, blocks: constexpr, hidden: constexpr, mask):
    values = ()
    for block in gl.static_range(blocks):
        values += (gl.load(row + block * hidden, mask, 0.0),)
    return values


@gluon.jit
def _store(row, values, hidden: constexpr, mask):
    for block in gl.static_range(len(values)):
        gl.store(row + block * hidden, values[block], mask)


@gluon.jit
def forward(
    offsets,
    inputs,  # [responses, gates * hidden]
    weights,  # [gates, size, size]
    candidate_bias,
    start,  # [students, state size], like `last`
    states,  # [responses + students, hidden]
    last,
    tape,  # or None
    gates: constexpr,
    hidden: constexpr,
    size: constexpr,
    lanes: constexpr,
):
    w, units = _matrices(weights, gates, size, lanes)
    student, real, has_c = gl.program_id(0).to(gl.int64), units < hidden, units < (gates - 3) * hidden
    response, end = gl.load(offsets + student), gl.load(offsets + student + 1)
    bias, own = gl.load(candidate_bias + units, real, 0.0), student * (gates - 2) * hidden + units
    h, c = gl.load(start + own, real, 0.0), gl.load(start + own + hidden, has_c, 0.0)
    gl.store(states + (response + student) * hidden + units, h, real)

    ahead = _load(inputs + response * gates * hidden + units, gates, hidden, real & (response < end))
    while response < end:
        x, following = ahead, response + 1  # loaded a step early, which hides the wait for memory
        ahead = _load(inputs + following * gates * hidden + units, gates, hidden, real & (following < end))
        before = _as_inputs(_publish(h), w[0])
        first, second = _sigmoid(x[0] + gl.sum(w[0] * before, 1)), _sigmoid(x[1] + gl.sum(w[1] * before, 1))
        third = gl.sum(w[2] * before, 1)
        if gates == 4:
            g, o = _tanh(x[2] + third), _sigmoid(x[3] + gl.sum(w[3] * before, 1))
            kept = (h, first, second, g, o, c)
            c = second * c + first * g
            h = o * _tanh(c)
        else:
            n = _tanh(x[2] + first * (third + bias))
            kept = (h, first, second, n, third + bias)
            h = n + second * (h - n)
        if tape is not None:
            _store(tape + response * TAPE_BLOCKS * hidden + units, kept, hidden, real)
        gl.store(states + (following + student) * hidden + units, h, real)
        response = following
    gl.store(last + own, h, real)
    gl.store(last + own + hidden, c, has_c)


@gluon.jit
def backward(
    offsets,
    transposed,  # each gate's weights
    tape,
    d_states,
    d_last,
    d_start,
    d_inputs,
    d_products,  # of the recurrent weights and h. For an LSTM they are `d_inputs`, and are not written
    gates: constexpr,
    hidden: constexpr,
    size: constexpr,
    lanes: constexpr,
):
    w, units = _matrices(transposed, gates, size, lanes)
    student, real, has_c = gl.program_id(0).to(gl.int64), units < hidden, units < (gates - 3) * hidden
    begin, response = gl.load(offsets + student), gl.load(offsets + student + 1) - 1
    own, stride = student * (gates - 2) * hidden + units, TAPE_BLOCKS * hidden
    d_h, d_c = gl.load(d_last + own, real, 0.0), gl.load(d_last + own + hidden, has_c, 0.0)
    d_h += gl.load(d_states + (response + student + 1) * hidden + units, real, 0.0)

    ahead = _load(tape + response * stride + units, gates + 2, hidden, real & (response >= begin))
    while response >= begin:
        kept, earlier, row = ahead, response - 1, response * gates * hidden + units
        ahead = _load(tape + earlier * stride + units, gates + 2, hidden, real & (earlier >= begin))
        d_read = gl.load(d_states + (response + student) * hidden + units, real, 0.0)
        if gates == 4:
            _, i, f, g, o, c = kept
            squashed = _tanh(f * c + i * g)
            d_c += d_h * o * (1 - squashed * squashed)
            d_o = d_h * squashed * o * (1 - o)
            d = (d_c * g * i * (1 - i), d_c * c * f * (1 - f), d_c * i * (1 - g * g), d_o)
            d_c *= f
            _store(d_inputs + row, d, hidden, real)
        else:
            h, r, z, n, inner = kept
            d_n = d_h * (1 - z) * (1 - n * n)
            d = (d_n * inner * r * (1 - r), d_h * (h - n) * z * (1 - z), d_n * r)
            _store(d_inputs + row, (d[0], d[1], d_n), hidden, real)
            _store(d_products + row, d, hidden, real)
        published = ()
        for gate in gl.static_range(gates):
            published += (_publish(d[gate]),)
        products = w[0] * _as_inputs(published[0], w[0])
        for gate in gl.static_range(1, gates):
            products += w[gate] * _as_inputs(published[gate], w[0])
        through_gates = gl.sum(products, 1) + d_read
        d_h = through_gates if gates == 4 else through_gates + d_h * z
        response = earlier
    gl.store(d_start + own, d_h, real)
    gl.store(d_start + own + hidden, d_c, has_c)
