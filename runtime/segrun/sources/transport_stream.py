"""Restores the packet order of concatenated MPEG-TS recordings whose stream ids differ.

FFmpeg completes a packet when the next one with the same id begins. So it returns the last
packet of such a recording only at the end of the file, where it cannot be decoded.
"""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from segrun.sources.discovery import Input
from segrun.sources.video_container import open_container

if TYPE_CHECKING:
    from av import Packet
    from av.stream import Stream

# A timestamp step that differs from the packet's duration by this fraction is a discontinuity.
_MAX_STEP_DEVIATION = 0.5


def restore_packet_order(
    packets: Iterator["Packet[Stream]"], stream_index: int, item: Input
) -> Iterator["Packet[Stream]"]:
    """Yield the `packets` of the file `item`, with those of one stream in order of position.

    At the first discontinuity, if there is one, the file is demuxed once more to find them.
    """
    late_packets: deque[Packet[Stream]] | None = None
    expected_dts: int | None = None
    latest_position = -1
    for packet in packets:
        if packet.stream_index == stream_index and packet.pos is not None:
            if late_packets is not None and packet.pos < latest_position:
                continue
            latest_position = packet.pos
            if late_packets is None and _is_discontinuity(packet, expected_dts):
                late_packets = deque(_find_late_packets(item, stream_index))
            while late_packets and (late_packets[0].pos or 0) < packet.pos:
                late_packet = late_packets.popleft()
                late_packet.stream = packet.stream  # Its own container is closed.
                yield late_packet
            expected_dts = None if packet.dts is None else packet.dts + (packet.duration or 0)
        yield packet


def _is_discontinuity(packet: "Packet[Stream]", expected_dts: int | None) -> bool:
    if not packet.is_keyframe or packet.dts is None or expected_dts is None:
        return False
    return abs(packet.dts - expected_dts) > _MAX_STEP_DEVIATION * (packet.duration or 0)


def _find_late_packets(item: Input, stream_index: int) -> list["Packet[Stream]"]:
    late_packets = []
    latest_position = -1
    with open_container(item) as container:
        for packet in container.demux(stream_index):
            if packet.pos is None:
                continue
            if packet.pos < latest_position:
                late_packets.append(packet)
            latest_position = max(latest_position, packet.pos)
    return sorted(late_packets, key=lambda packet: packet.pos or 0)
