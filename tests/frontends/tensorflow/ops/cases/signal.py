from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


def _complex(c, shape):
    return tf.complex(c.tensor(shape), c.tensor(shape))


def _parts(z):
    return tf.stack([tf.math.real(z), tf.math.imag(z)]) if z.dtype.is_complex else z


@draws("Real Imag ComplexAbs Angle Conj")
def part(c, op):
    return _parts(raw(op, _complex(c, c.shape())))


@draws("Complex")
def arithmetic(c, op):
    shape = c.shape(2, 3)
    a, b = _complex(c, shape), _complex(c, shape)
    step = c.pick(
        lambda: a * b - a,
        lambda: a / (b + 9),
        lambda: tf.exp(a),
        lambda: tf.square(a),
        lambda: tf.concat([a, b], 1)[:, ::-2],
        lambda: tf.reduce_mean(tf.transpose(a, conjugate=True), 0),
        lambda: a * tf.cast(tf.abs(b), tf.complex64),
        lambda: tf.matmul(a, b, adjoint_b=True),
        lambda: tf.pad(a, [[1, 0]] * len(shape)),
    )
    return _parts(step())


@draws("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D")
def transform(c, op):
    return _parts(raw(op, _complex(c, [*c.shape(0, 1), *c.integers(3, 1, 9)])))


@draws("RFFT RFFT2D IRFFT IRFFT2D")
def real_transform(c, op):
    lengths = c.integers(1 + op.endswith("2D"), 2, 12)
    shape = [*c.shape(0, 2), *(length + c.integer(0, 2) for length in lengths)]
    return _parts(raw(op, _complex(c, shape) if op.startswith("I") else c.tensor(shape), lengths))


@draws("RFFT")
def short_time(c, op):
    frame = c.integer(4, 20)
    x = c.tensor([*c.shape(0, 1), c.size(frame, 60)])
    return tf.abs(tf.signal.stft(x, frame, c.integer(1, 9), pad_end=c.flag()))


@draws("AudioSpectrogram")
def spectrogram(c, op):
    window = c.integer(2, 40)
    x = c.tensor([c.size(window, 120), c.integer(1, 2)], low=-1, high=1)
    return raw(op, x, window_size=window, stride=c.integer(1, 30), magnitude_squared=c.flag())


@draws("Mfcc")
def cepstrum(c, op):
    x, channels = c.tensor([c.size(1, 2), c.size(), c.pick(129, 257)], low=0, high=9), c.pick(40, 10, 23)
    limits = {"lower_frequency_limit": c.pick(20.0, 300.0), "upper_frequency_limit": c.pick(4000.0, 3500.0)}
    counts = {"filterbank_channel_count": channels, "dct_coefficient_count": c.integer(1, channels)}
    return raw(op, x, c.pick(16000, 8000, 44100), **limits, **counts)
