"""Reads a container's packets, and puts them on one continuous clock that starts at 0."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from segrun.errors import InputError
from segrun.sources.audio import (
    MAX_CLOCK_OFFSET_SECONDS,
    MAX_INTERLEAVE_SECONDS,
    AudioChunk,
    AudioCollector,
)
from segrun.sources.discovery import Input
from segrun.sources.transport_stream import restore_packet_order
from segrun.sources.video_container import (
    CONTAINER_TICKS_PER_SECOND,
    DEFAULT_FRAME_RATE,
    check_truncation,
)
from segrun.system import import_optional

if TYPE_CHECKING:
    from av import Packet
    from av.audio.stream import AudioStream
    from av.container import InputContainer
    from av.stream import Stream
    from av.video.stream import VideoStream

_SEEK_BACKOFF_SECONDS = (0, 1, 10)
# A decoding timestamp that falls by more than this starts another recording.
_MAX_TIMESTAMP_JITTER_SECONDS = 1.0
_ASSUMED_AUDIO_DURATION_SECONDS = 60.0
# Concatenation breaks MPEG-TS continuity counters too, and flags one of this many last packets.
_CONCATENATION_LOOKAHEAD_PACKETS = 2


@dataclass
class VideoPacket:
    """A compressed frame, and what is known about it before it is decoded."""

    packet: "Packet[VideoStream]"
    time: float | None
    """Seconds from the start of the video. None if the container has no timestamps."""
    is_reordered: bool
    """Whether it is displayed before a frame that precedes it in the file, as a B-frame is."""
    is_incomplete: bool = False
    """Whether the container reports that some of its bytes are missing."""


class Demuxer:
    """Yields the packets of the main video stream, and collects the audio between them."""

    def __init__(self, container: "InputContainer", item: Input, start: float | None) -> None:
        """Raises `InputError` if `container` has no video stream that can be decoded."""
        stream = container.streams.best("video")
        if not container.streams.video:
            raise InputError(f"Cannot read {item.source}: it has no video stream.")
        self.stream = cast("VideoStream", stream or container.streams.video[0])
        if self.stream.codec_context is None:
            raise InputError(f"Cannot read {item.source}: FFmpeg has no decoder for its codec.")
        self.frame_rate = float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        # AVI stores no presentation timestamps, and FFmpeg's are out of order around B-frames.
        self.is_avi = container.format.name == "avi"
        self.origin = (container.start_time or 0) / CONTAINER_TICKS_PER_SECOND
        """The container time of the video's time 0, in seconds."""
        self.end_time = 0.0
        """The end of the latest video packet, in seconds."""
        self.first_index = 0
        """The number of frames that were skipped to reach `start`."""
        self.is_first_index_counted = False
        """Whether `first_index` counts packets, and so omits an open GOP's leading frames."""
        self.read_error: Exception | None = None
        """The FFmpeg error that ended the packets, to raise once the decoder is drained."""
        self._container = container
        self._item = item
        self._start = start
        self._container_end_time = 0.0
        self._latest_time = -math.inf
        self._previous_dts: int | None = None
        self._concatenation_ticks = 0
        self._audio = self._create_audio_collectors()
        self._packets = self._demux_packets()

    def read_packets(self, is_live: bool) -> Iterator[VideoPacket]:
        """Yield the video packets from the last keyframe at or before `start`."""
        if is_live:
            return self._packets
        # Without timestamps, reordered frames can only be counted as they are decoded.
        can_skip = not (self.is_avi and self.stream.codec_context.has_b_frames)
        if self._start and can_skip:
            return _mark_incomplete_packets(self._skip_packets(self._start))
        return _mark_incomplete_packets(self._packets)

    def take_audio(self, end: float | None = None) -> tuple[AudioChunk, ...]:
        """Return each track's packets since the previous call that begin before `end` seconds."""
        return tuple(collector.take_chunk(end) for collector in self._audio.values())

    def read_audio_until(self, end: float) -> None:
        """Read on, discarding video packets, until the audio before `end` seconds is collected."""
        while any((collector.end_time or 0) < end for collector in self._audio.values()):
            if self._latest_time > end + MAX_INTERLEAVE_SECONDS or not next(self._packets, None):
                return

    def close(self) -> None:
        """Stop reading. Unread packets would keep the decoder's buffers in a reference cycle."""
        self._packets.close()

    def check_truncation(self) -> None:
        """After the last packet, raise `InputError` if the file is shorter than it declares."""
        check_truncation(self._container, self.stream, self._item, self._container_end_time)

    def _create_audio_collectors(self) -> dict[int, AudioCollector]:
        """Also moves `origin` to the video's start if all audio ends long before that."""
        streams = [stream for stream in self._container.streams.audio if stream.codec_context]
        video_start = _to_seconds(self.stream, self.stream.start_time)
        early_starts = {}
        for stream in streams:
            audio_start = _to_seconds(stream, stream.start_time)
            if video_start is None or audio_start is None:
                continue
            duration = _to_seconds(stream, stream.duration) or _ASSUMED_AUDIO_DURATION_SECONDS
            if audio_start + max(duration, MAX_CLOCK_OFFSET_SECONDS) < video_start:
                early_starts[stream.index] = audio_start
                self.origin = video_start
        collectors = {
            stream.index: AudioCollector(stream, self.origin, self._start or 0)
            for stream in streams
        }
        for index, audio_start in early_starts.items():
            collectors[index].align_start(audio_start)
        return collectors

    def _demux_packets(self) -> Generator[VideoPacket, None, None]:
        packets = self._container.demux()
        if self._container.format.name == "mpegts" and (self._container.size or 0) > 0:
            packets = restore_packet_order(packets, self.stream.index, self._item)
        for packet in self._defer_read_error(packets):
            stream = packet.stream
            # Empty packets flush decoders, and one timecode packet spans the declared duration.
            if stream is None or not packet.size or stream.type == "data":
                continue
            packet_time = self._get_container_time(packet)
            if packet_time is not None:
                packet_end = packet_time + float((packet.duration or 0) * packet.time_base)
                self._container_end_time = max(
                    self._container_end_time, packet_end - min(self.origin, 0)
                )
            if stream.index == self.stream.index:
                yield self._create_video_packet(cast("Packet[VideoStream]", packet))
            elif collector := self._audio.get(stream.index):
                collector.add_packet(
                    cast("Packet[AudioStream]", packet),
                    max(self.end_time, self._start or 0),
                    float(self._concatenation_ticks * self.stream.time_base),
                )

    def _defer_read_error(self, packets: Iterator["Packet[Stream]"]) -> Iterator["Packet[Stream]"]:
        try:
            yield from packets
        except import_optional("av", "video").FFmpegError as error:
            self.read_error = error

    def _get_container_time(self, packet: "Packet[Stream] | Packet[VideoStream]") -> float | None:
        ticks = packet.dts if self.is_avi else packet.pts
        return None if ticks is None else float(ticks * packet.time_base)

    def _create_video_packet(self, packet: "Packet[VideoStream]") -> VideoPacket:
        time_base = float(self.stream.time_base)
        time = self._get_container_time(packet)
        if time is None:
            return VideoPacket(packet, None, is_reordered=False)
        time += self._concatenation_ticks * time_base - self.origin
        if packet.is_discard:
            is_reordered = False
        else:
            if self._is_start_of_recording(packet, time):
                shift_ticks = round((self.end_time - time) / time_base)
                self._concatenation_ticks += shift_ticks
                time += shift_ticks * time_base
            is_reordered = time < self._latest_time
            self._previous_dts = packet.dts
            if not is_reordered:
                self._latest_time = time
                self.end_time = time + ((packet.duration or 0) * time_base or 1 / self.frame_rate)
        if packet.pts is not None:
            packet.pts += self._concatenation_ticks
        return VideoPacket(packet, time, is_reordered)

    def _is_start_of_recording(self, packet: "Packet[VideoStream]", time: float) -> bool:
        """Return whether the timestamps restart at `packet`, as in concatenated files."""
        if packet.is_keyframe:
            return time < self._latest_time
        if packet.dts is None or self._previous_dts is None:
            return False
        step_seconds = float((packet.dts - self._previous_dts) * packet.time_base)
        return step_seconds < -_MAX_TIMESTAMP_JITTER_SECONDS

    def _skip_packets(self, start: float) -> Iterator[VideoPacket]:
        """Yield the packets from the last keyframe at or before `start`, and set `first_index`."""
        can_seek = self._has_constant_frame_rate()
        if can_seek:
            self._seek_keyframe(start)
        group: list[VideoPacket] = []
        for entry in self._packets:
            if entry.time is None or entry.time > start:
                group.append(entry)
                break
            if entry.packet.is_keyframe:
                if can_seek:
                    ticks = (entry.packet.pts or 0) - (self.stream.start_time or 0)
                    self.first_index = round(ticks * self.stream.time_base * self.frame_rate)
                else:
                    self.first_index += sum(not each.packet.is_discard for each in group)
                    self.is_first_index_counted = True
                group.clear()
            group.append(entry)
        yield from group
        del group
        yield from self._packets

    def _has_constant_frame_rate(self) -> bool:
        """Return whether a frame's index follows from its time, which seeking requires."""
        stream = self.stream
        duration = _to_seconds(stream, stream.duration) or 0
        return (
            not self.is_avi
            and stream.average_rate == stream.guessed_rate
            and 0 < stream.frames == round(duration * self.frame_rate)
        )

    def _seek_keyframe(self, start: float) -> None:
        # FFmpeg may select a keyframe that is displayed after the target, so back off and retry.
        for backoff in (*_SEEK_BACKOFF_SECONDS, start):
            target = int((max(start - backoff, 0) + self.origin) / float(self.stream.time_base))
            self._container.seek(target, stream=self.stream)
            keyframe_time = self._get_container_time(next(self._container.demux(self.stream)))
            if keyframe_time is not None and keyframe_time - self.origin <= start:
                break
        self._container.seek(target, stream=self.stream)


def _to_seconds(stream: "Stream", ticks: int | None) -> float | None:
    return None if ticks is None else float(ticks * stream.time_base)


def _mark_incomplete_packets(packets: Iterator[VideoPacket]) -> Iterator[VideoPacket]:
    """Set `is_incomplete` on the packets flagged as corrupt, except at the end of a recording."""
    lookahead: deque[VideoPacket] = deque()
    for entry in packets:
        if entry.packet.is_keyframe:
            for previous in lookahead:
                previous.is_incomplete = False
        entry.is_incomplete = entry.packet.is_corrupt
        lookahead.append(entry)
        if len(lookahead) > _CONCATENATION_LOOKAHEAD_PACKETS:
            yield lookahead.popleft()
    yield from lookahead
