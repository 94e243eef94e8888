"""A video's audio, which accompanies its frames undecoded until a writer needs it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from segrun.system import import_optional

if TYPE_CHECKING:
    from av import AudioFrame, Packet
    from av.audio.stream import AudioStream

MAX_CLOCK_OFFSET_SECONDS = 10.0
"""Audio that is stamped further than this from the video is assumed to use another clock."""
MAX_INTERLEAVE_SECONDS = 2.0
"""How far audio packets may trail the video packets of the same time in a container."""

_MAX_JITTER_SECONDS = 0.1
# A decoder needs the packets just before the first audible one.
_PREROLL_SECONDS = 0.2


class AudioTrack:
    """One audio stream of an input. It remains usable after its container is closed."""

    def __init__(self, stream: "AudioStream") -> None:
        self.decoder = stream.codec_context
        self.language = stream.language
        self.disposition = stream.disposition


@dataclass(frozen=True)
class AudioChunk:
    """Consecutive packets of one track, possibly none. A video frame has a chunk of each track."""

    track: AudioTrack
    packets: tuple[tuple[float, "Packet[AudioStream]"], ...]
    """Each packet with its time, in seconds on the clock of `Frame.time`."""

    def shift_time(self, seconds: float) -> Self:
        """Return a copy whose packets are `seconds` later."""
        packets = tuple((time + seconds, packet) for time, packet in self.packets)
        return replace(self, packets=packets)

    @cached_property
    def frames(self) -> list[tuple[float, "AudioFrame"]]:
        """The decoded frames with their times. A track's chunks must be decoded in order."""
        av = import_optional("av", "video")
        frames = []
        for time, packet in self.packets:
            # A damaged packet becomes silence, and does not fail the video.
            with suppress(av.FFmpegError):
                for frame in self.track.decoder.decode(packet):
                    # The decoder trims the priming samples of a packet that starts before 0.
                    if (packet.pts or 0) < 0 and frame.pts == 0:
                        time -= float((packet.pts or 0) * packet.time_base)
                    frames.append((time, frame))
                    time += frame.samples / frame.sample_rate
        return frames


class AudioCollector:
    """Buffers the packets of one track, with their timestamps mapped to the video's clock."""

    def __init__(self, stream: "AudioStream", origin: float, start: float) -> None:
        """`origin` is the container time of the video's time 0. Audio before `start` is dropped."""
        self._track = AudioTrack(stream)
        self._start = start
        self._packets: list[tuple[float, Packet[AudioStream]]] = []
        self._clock_offset = -origin
        self._concatenation_offset = 0.0
        self.end_time: float | None = None
        """The end of the latest packet, in seconds."""

    def align_start(self, container_time: float) -> None:
        """Map `container_time`, in seconds, to the video's time 0."""
        self._clock_offset = -container_time

    def add_packet(
        self, packet: "Packet[AudioStream]", video_time: float, concatenation_offset: float
    ) -> None:
        """Buffer `packet`.

        Args:
            packet: The track's next packet.
            video_time: The end of the latest video packet, in seconds.
            concatenation_offset: The seconds that are now added to the video's timestamps.
        """
        if packet.pts is None:
            time = self.end_time or 0.0
        else:
            container_time = float(packet.pts * packet.time_base)
            time = self._map_time(container_time, video_time, concatenation_offset)
        if self.end_time is not None and time < self.end_time - MAX_INTERLEAVE_SECONDS:
            return  # The start of the next recording, whose offset is not known yet.
        self.end_time = time + float((packet.duration or 0) * packet.time_base)
        if self.end_time >= self._start - _PREROLL_SECONDS:
            self._packets.append((time, packet))

    def take_chunk(self, end: float | None = None) -> AudioChunk:
        """Empty the buffer, and return its packets that begin before `end` seconds."""
        packets = tuple(entry for entry in self._packets if end is None or entry[0] < end)
        self._packets.clear()
        return AudioChunk(self._track, packets)

    def _map_time(
        self, container_time: float, video_time: float, concatenation_offset: float
    ) -> float:
        time = container_time + self._clock_offset + self._concatenation_offset
        expected_time = self.end_time or 0.0
        correction = 0.0
        if time > expected_time + _MAX_JITTER_SECONDS:
            if time > video_time + MAX_CLOCK_OFFSET_SECONDS:
                correction = expected_time - time
        elif self.end_time is not None and time < expected_time - _MAX_JITTER_SECONDS:
            if concatenation_offset != self._concatenation_offset:
                time += concatenation_offset - self._concatenation_offset
                self._concatenation_offset = concatenation_offset
            elif video_time > expected_time + MAX_INTERLEAVE_SECONDS:
                correction = video_time - time  # Only the audio clock was reset.
        self._clock_offset += correction
        return time + correction
