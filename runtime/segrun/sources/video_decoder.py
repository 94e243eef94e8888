"""Decodes video packets, numbers the frames, and identifies the damaged ones."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from segrun.sources.video_demuxer import Demuxer, VideoPacket
from segrun.system import count_usable_cpus, import_optional

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.video.stream import VideoStream

_TIME_DECIMALS = 6
_TIME_TOLERANCE_SECONDS = 1e-6
# The decoders whose damage reporting with frame threads is handled here.
_FRAME_THREADED_CODECS = ("h264", "hevc")
_MAX_FRAME_THREADS = 8
_MAX_SLICE_THREADS = 16
# Bounds the memory of threads beyond the CPU count: 8 in all at 1080p, and none more at 4K.
_EXTRA_THREAD_PIXEL_BUDGET = 20_000_000
# One thread decodes a smaller frame in about 1 ms, and frame threads add 20% of CPU time to that.
_MIN_FRAME_THREAD_PIXELS = 500_000
_H264_MAX_REORDER_DEPTH = 16


@dataclass(frozen=True)
class DecodedFrame:
    """A frame in its codec's pixel format. `time` is in seconds from the start of the video."""

    frame: "VideoFrame"
    index: int
    time: float
    is_damaged: bool
    """Whether its data, or that of a frame from which it is predicted, is damaged."""


@dataclass(order=True)
class _PendingPacket:
    """A packet that was sent to the decoder, whose frame has not been returned."""

    time: float
    is_reordered: bool = field(compare=False)
    is_incomplete: bool = field(compare=False)
    has_failed: bool = field(compare=False)


class VideoDecoder:
    """Frames keep their indices and times when others are skipped or lost."""

    def __init__(self, demuxer: Demuxer, is_live: bool, cpu_count: int | None = None) -> None:
        """The decoder's threads use up to `cpu_count` CPUs; by default all that are usable."""
        self.error_count = 0
        """The number of packets that the decoder rejected."""
        self._av = import_optional("av", "video")
        self._demuxer = demuxer
        self._is_live = is_live
        self._codec = demuxer.stream.codec_context
        self._pending: list[_PendingPacket] = []
        self._frame_count = 0
        self._is_reference_damaged = False
        self._frame_thread_count = self._configure_threads(cpu_count or count_usable_cpus())

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield the frames in display order, the damaged ones included, then any read error."""
        keyframe = None
        for entry in self._demuxer.read_packets(self._is_live):
            if entry.packet.is_keyframe or keyframe is None:
                keyframe = entry.packet
            yield from map(self._identify_frame, self._submit_packet(entry))
        if self._frame_thread_count and keyframe is not None:
            # While draining, errors discard frames and damage flags are lost. So first make
            # every thread finish, by sending each a packet that it is told to skip.
            self._codec.skip_frame = "ALL"
            for _ in range(self._frame_thread_count):
                yield from map(self._identify_frame, self._decode_packet(keyframe))
        yield from map(self._identify_frame, self._decode_packet(None))
        if self._demuxer.read_error:
            raise self._demuxer.read_error

    def _configure_threads(self, cpu_count: int) -> int:
        """Choose frame or slice threads, and return the number of frame threads."""
        codec = self._codec
        pixel_count = codec.width * codec.height
        thread_count = cpu_count + 1
        if cpu_count >= count_usable_cpus():
            # A keyframe takes as long as several other frames, which more threads decode meanwhile.
            thread_count = max(thread_count, _EXTRA_THREAD_PIXEL_BUDGET // max(pixel_count, 1))
        thread_count = min(thread_count, _MAX_FRAME_THREADS)
        # Frame threads add latency, and report errors late: only timestamps then locate them.
        has_timestamps = not self._demuxer.is_avi and self._demuxer.stream.start_time is not None
        can_use_frame_threads = (
            codec.name in _FRAME_THREADED_CODECS
            and has_timestamps
            and not self._is_live
            and cpu_count > 1
            and pixel_count >= _MIN_FRAME_THREAD_PIXELS
            and codec.reorder_depth + thread_count <= _H264_MAX_REORDER_DEPTH
        )
        if not can_use_frame_threads:
            codec.thread_type = "SLICE"
            codec.thread_count = min(cpu_count, _MAX_SLICE_THREADS)
            return 0
        codec.thread_type = "FRAME"
        codec.thread_count = thread_count
        if codec.name == "h264":
            # A frame's damage flag is copied by the thread that outputs it, possibly before the
            # thread that decodes it has set it. This delay makes that thread finish first.
            codec.reorder_depth += thread_count
        return thread_count

    def _decode_packet(self, packet: "Packet[VideoStream] | None") -> list["VideoFrame"]:
        try:
            return self._codec.decode(packet)
        except self._av.FFmpegError:
            self.error_count += 1
            return []

    def _submit_packet(self, entry: VideoPacket) -> list["VideoFrame"]:
        previous_error_count = self.error_count
        frames = self._decode_packet(entry.packet)
        # With frame threads, an error belongs to an earlier packet.
        has_failed = self.error_count > previous_error_count and not self._frame_thread_count
        if entry.time is not None and not entry.packet.is_discard:
            pending = _PendingPacket(
                entry.time, entry.is_reordered, entry.is_incomplete, has_failed
            )
            heapq.heappush(self._pending, pending)
        elif has_failed:
            self._frame_count += 1
            self._is_reference_damaged = True
        return frames

    def _identify_frame(self, frame: "VideoFrame") -> DecodedFrame:
        demuxer = self._demuxer
        pending = self._pending
        if frame.pts is None or demuxer.is_avi:
            while pending and pending[0].has_failed:
                self._record_lost_frame(heapq.heappop(pending))
            time = pending[0].time if pending else self._frame_count / demuxer.frame_rate
        else:
            time = float(frame.pts * demuxer.stream.time_base) - demuxer.origin
            self._discard_pending_packets(time)
        packet = None
        if pending and pending[0].time < time + _TIME_TOLERANCE_SECONDS:
            packet = heapq.heappop(pending)

        if frame.key_frame:
            self._is_reference_damaged = False
        has_own_damage = frame.is_corrupt or bool(packet and packet.is_incomplete)
        is_damaged = has_own_damage or self._is_reference_damaged
        # The frames up to the next keyframe are predicted from this one, unless it is a B-frame.
        if has_own_damage and not (packet and packet.is_reordered and not packet.is_incomplete):
            self._is_reference_damaged = True
        index = demuxer.first_index + self._frame_count
        self._frame_count += 1
        return DecodedFrame(frame, index, round(time, _TIME_DECIMALS), is_damaged)

    def _discard_pending_packets(self, time: float) -> None:
        """Account for the packets before `time` seconds, which produced no frame."""
        is_after_skip = self._demuxer.is_first_index_counted and not self._frame_count
        while self._pending and self._pending[0].time < time - _TIME_TOLERANCE_SECONDS:
            packet = heapq.heappop(self._pending)
            # Any other such packet is a second field, or precedes the first keyframe.
            if packet.has_failed or (self._frame_thread_count and self.error_count):
                self._record_lost_frame(packet)
            elif is_after_skip or self.error_count:
                self._frame_count += 1

    def _record_lost_frame(self, packet: _PendingPacket) -> None:
        self._frame_count += 1
        if not packet.is_reordered:
            self._is_reference_damaged = True
