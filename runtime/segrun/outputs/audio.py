"""Encodes an audio track as AAC, synchronized with its timestamps."""

from fractions import Fraction
from typing import TYPE_CHECKING

from segrun.sources.audio import AudioChunk, AudioTrack
from segrun.system import import_optional

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler
    from av.container import OutputContainer

_SAMPLE_RATE_HZ = 48_000
_AAC_FRAME_SAMPLES = 1024
# A camera's audio clock drifts and its timestamps jitter. FFmpeg's resampler ignores an offset
# under `min_comp` seconds, stretches the audio by at most the fraction `max_soft_comp` to remove
# a larger one, and inserts silence or drops samples for one over `min_hard_comp` seconds.
_SYNCHRONIZATION_OPTIONS = {
    "min_comp": "0.02",
    "max_soft_comp": "0.05",
    "min_hard_comp": "0.1",
    "first_pts": "0",
    "flags": "res",
}


class AudioEncoder:
    """Adds one stereo AAC stream, which every player supports, to `container`."""

    def __init__(self, container: "OutputContainer", track: AudioTrack, start_time: float) -> None:
        """`start_time` is the source time, in seconds, at which the output begins."""
        self._av = import_optional("av", "video")
        self._container = container
        self._stream = container.add_stream("aac", _SAMPLE_RATE_HZ)
        self._stream.disposition = track.disposition
        if track.language:
            self._stream.metadata["language"] = track.language
        self._start_time = start_time
        self._sample_count = 0
        self._resampler: AudioResampler | None = None
        self._resampler_start_time = start_time
        self._input_format: tuple[str, str, int] | None = None

    def write_chunk(self, chunk: AudioChunk) -> None:
        """Encode the track's next chunk. Audio before the start of the output is dropped."""
        for time, frame in chunk.frames:
            if time + frame.samples / frame.sample_rate <= self._start_time:
                continue
            input_format = (frame.format.name, frame.layout.name, frame.sample_rate)
            if input_format != self._input_format:
                self._input_format = input_format
                self._replace_resampler()
            frame.time_base = Fraction(1, frame.sample_rate)
            frame.pts = round((time - self._resampler_start_time) * frame.sample_rate)
            self._encode_frame(frame)

    def flush_samples(self) -> None:
        """Write the samples that the resampler and the encoder still hold."""
        self._encode_frame(None)
        self._container.mux(self._stream.encode(None))

    def _replace_resampler(self) -> None:
        self._encode_frame(None)
        self._resampler_start_time = self._start_time + self._sample_count / _SAMPLE_RATE_HZ
        self._resampler = self._av.AudioResampler(
            "fltp", "stereo", _SAMPLE_RATE_HZ, _AAC_FRAME_SAMPLES, _SYNCHRONIZATION_OPTIONS
        )

    def _encode_frame(self, frame: "AudioFrame | None") -> None:
        """Resample and encode `frame`. None flushes the resampler."""
        if self._resampler is None:
            return
        for resampled in self._resampler.resample(frame):
            resampled.time_base = Fraction(1, _SAMPLE_RATE_HZ)
            resampled.pts = self._sample_count
            self._sample_count += resampled.samples
            self._container.mux(self._stream.encode(resampled))
