"""Decodes the sampled frames of a video file, and as few others as its codec allows, in a child process.

A first pass reads only packets, which gives each frame's place without trusting the header. The second decodes on
FFmpeg's threads, while others convert and resize the frames that are done, and the main thread sends them.

FFmpeg's threads take consecutive frames, which depend on each other, so they all wait while one decodes a keyframe. A
video with several keyframes is therefore cut into shares, each with a decoder of its own.
"""

import bisect
import itertools
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from culet.text.media.attachments import MediaError
from culet.text.media.child import NATIVE_STACKS_BYTES, run_in_child
from culet.text.media.containers import child_bytes, open_container
from culet.text.media.images import image_item
from culet.text.media.pool import Allowance
from culet.text.media.videos import DEFAULT_RATE, Frame, FrameRules

_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,gif"
_UNREADABLE = "is damaged, or is not MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF video"
_CPU_SECONDS = 300  # Of all threads together.
_MAX_THREADS, _MAX_DECODERS, _MIN_SHARE_THREADS = 16, 4, 8
_DIVISIBLE_CODECS = ("h264", "hevc", "vp8", "vp9")  # Older ones may take settings from the first frame alone.
_THREADED_PIXELS = 48 << 20  # In the frames that threads work on at once, so that 4K takes six threads.
# For each pixel of a frame: the codec's references in 10 bits, and a thread's frame in YUV and RGB.
_BYTES_PER_PIXEL, _THREAD_BYTES_PER_PIXEL = 40, 12
_USUAL_BYTES = 640 << 20  # Enough for two decoders of 720p.
_FOUR_BYTE_LENGTHS = re.compile(rb"(?s)\x01...\xff")  # An avcC header for a 32-bit length before each NAL unit.
_NAL_REF_IDC = 0x60
# After a start code or a length, H.264's recovery point SEI with a recovery_frame_cnt above 0.
_GRADUAL_RECOVERY = re.compile(rb"(?s)\x00\x00(?:\x01|\x00.)\x06\x06[\x01-\x08][\x00-\x7f]")


class _Packet(NamedTuple):
    pts: int | None
    is_keyframe: bool
    is_shown: bool  # A trimmed MP4 keeps the frames that lead up to its first.


class _Survey(NamedTuple):
    packets: list[_Packet]  # From the first keyframe on.
    rate: float  # Frames a second.
    num_pixels: int  # Of a frame.
    codec: str


def decode_video(data: bytes, rules: FrameRules, allowance: Allowance) -> list[Frame]:
    # Only the child can tell what a file needs, and if that is more, it is sent and surveyed again.
    allowance.require(max(child_bytes(len(data)), int(min(_USUAL_BYTES, allowance.most_bytes / 3))))
    max_bytes = int(allowance.num_bytes) + NATIVE_STACKS_BYTES
    return list(run_in_child(partial(_decode, data, rules, allowance), max_bytes, _CPU_SECONDS, allowance))


def _decode(data: bytes, rules: FrameRules, allowance: Allowance) -> Iterator[Frame]:
    import av

    try:
        packets, rate, num_pixels, codec = _survey(data, rules.max_pixels)
        indices = rules.sample(sum(packet.is_shown for packet in packets), rate)
        kept_bytes = child_bytes(len(data)) + 3 * len(indices) * min(num_pixels, rules.max_kept_pixels)
        most_threads, num_cores = max(1, _THREADED_PIXELS // num_pixels), _count_cores()
        most_shares = min(_MAX_DECODERS, num_cores, most_threads // _MIN_SHARE_THREADS)
        for count in range(max(1, most_shares) if codec in _DIVISIBLE_CODECS else 1, 0, -1):
            shares = _divide(packets, indices, count)
            num_threads = min(_MAX_THREADS, num_cores, most_threads // len(shares))
            if (needed_bytes := kept_bytes + _work_bytes(num_pixels, len(shares), num_threads)) <= allowance.most_bytes:
                break
        allowance.require(needed_bytes)
        with ExitStack() as stack:
            decoding = []
            for share in shares:
                stream = _video_stream(stack.enter_context(open_container(data, _DEMUXERS)))
                stream.thread_type, stream.thread_count = "AUTO", num_threads
                stream.codec_context.options = {"max_pixels": str(min(2 * rules.max_pixels, 1 << 30))}  # With padding.
                times = [index / rate for index in share]
                decoding.append(zip(times, _decode_frames(stream, packets, share), strict=True))
            yield from _convert_all(decoding, rules, num_threads)
    except MemoryError:
        raise
    except (av.FFmpegError, ValueError):
        raise MediaError(_UNREADABLE) from None


def _work_bytes(num_pixels: int, num_decoders: int, num_threads: int) -> int:
    """A child's limit already allows for the stacks of one decoder."""
    frames_bytes = num_decoders * num_pixels * (_BYTES_PER_PIXEL + num_threads * _THREAD_BYTES_PER_PIXEL)
    return frames_bytes + (num_decoders - 1) * num_threads * NATIVE_STACKS_BYTES // _MAX_THREADS


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _survey(data: bytes, max_pixels: int) -> _Survey:
    with open_container(data, _DEMUXERS) as container:
        stream, packets = _video_stream(container), list[_Packet]()
        if (num_pixels := stream.width * stream.height) > max_pixels:
            raise MediaError(f"has {stream.width}x{stream.height} pixels; --max-image-pixels is {max_pixels:,}")
        changes_settings = False
        for packet in _demux(stream):
            if packet.is_corrupt:
                raise MediaError("is cut short or damaged")
            packets.append(_Packet(packet.pts, _is_keyframe(packet, stream.codec_context), not packet.is_discard))
            changes_settings |= packet.has_sidedata("new_extradata")
        if container.format.name == "avi":  # It stores no times, and FFmpeg's guesses ignore reordering.
            packets = [packet._replace(pts=None) for packet in packets]
        lost = _lost_leading_times(data, packets)
        packets = [packet._replace(is_shown=False) if packet.pts in lost else packet for packet in packets]
        times = [float(packet.pts * stream.time_base) for packet in packets if packet.pts is not None]
        measured = (len(times) - 1) / np.ptp(times) if len(set(times)) > 1 else DEFAULT_RATE
        if changes_settings:  # As where two recordings were joined. A decoder must then see every packet.
            packets = [packet._replace(pts=None) for packet in packets]
        num_pixels = num_pixels or _THREADED_PIXELS // _MAX_THREADS
        return _Survey(packets, float(stream.average_rate or measured), num_pixels, stream.codec_context.name)


def _is_keyframe(packet: Any, codec: Any) -> bool:
    """Containers also flag the start of an intra refresh, from which a decoder shows nothing for many frames."""
    return packet.is_keyframe and not (codec.name == "h264" and _GRADUAL_RECOVERY.search(memoryview(packet)))


def _lost_leading_times(data: bytes, packets: Sequence[_Packet]) -> set[int | None]:
    """Frames shown before the first keyframe may refer to a part that was cut off. Only the decoder can tell."""
    if not packets or (first := packets[0].pts) is None:
        return set()
    leading = list(itertools.takewhile(lambda packet: packet.pts is not None and packet.pts < first, packets[1:]))
    if not any(packet.is_shown for packet in leading):
        return set()
    with open_container(data, _DEMUXERS) as container:
        stream = _video_stream(container)
        stream.thread_count = 1
        start = itertools.chain(itertools.islice(_demux(stream), 1 + len(leading)), [None])
        decoded = {frame.pts for packet in start for frame in stream.codec_context.decode(packet)}
    return {packet.pts for packet in leading} - decoded


def _video_stream(container: Any) -> Any:
    import av

    streams = [each for each in container.streams.video if av.stream.Disposition.attached_pic not in each.disposition]
    if not streams:
        raise MediaError("has no video track")
    if streams[0].codec_context is None:
        raise MediaError("has a video codec that FFmpeg does not decode")
    return streams[0]


def _demux(stream: Any) -> Iterator[Any]:
    """From the first keyframe, since a recording may begin in the middle of a stream."""
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)


def _shown_times(packets: Sequence[_Packet]) -> list[int] | None:
    """Each frame's, in order. None if only decoding every frame tells their order."""
    times = [packet.pts for packet in packets if packet.is_shown]
    return None if None in times or len(set(times)) < len(times) else sorted(cast(list[int], times))


def _divide(packets: Sequence[_Packet], indices: list[int], most_shares: int) -> list[list[int]]:
    """Cuts `indices` into shares, only where a keyframe lies between two of them."""
    if (times := _shown_times(packets)) is None:
        return [indices]
    key_times = sorted(packet.pts for packet in packets if packet.is_keyframe and packet.pts is not None)
    runs = [list(run) for _, run in itertools.groupby(indices, lambda index: bisect.bisect(key_times, times[index]))]
    count = min(most_shares, len(runs))
    ends = [len(runs) * share // count for share in range(count + 1)]
    return [list(itertools.chain(*runs[start:stop])) for start, stop in itertools.pairwise(ends)]


def _decode_frames(stream: Any, packets: Sequence[_Packet], indices: Sequence[int]) -> Iterator[Any]:
    """The frames at `indices`, which count in the order in which frames are shown."""
    codec = stream.codec_context
    if (times := _shown_times(packets)) is None:
        every = (frame for packet in itertools.chain(_demux(stream), [None]) for frame in codec.decode(packet))
        chosen = set(indices)
        yield from (frame for index, frame in enumerate(itertools.islice(every, indices[-1] + 1)) if index in chosen)
        return
    wanted = {times[index] for index in indices}
    needed = _needed_packets(packets, wanted)
    for place, packet in zip(range(max(needed) + 1), _demux(stream), strict=False):
        if place not in needed:
            continue
        codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        frames = [] if packet.pts not in wanted and _is_disposable(packet, codec) else codec.decode(packet)
        if place + 1 not in needed:
            frames += codec.decode(None)
            codec.flush_buffers()
        yield from (frame for frame in frames if frame.pts in wanted)


def _is_disposable(packet: Any, codec: Any) -> bool:
    """Whether it is H.264 that no frame refers to. FFmpeg would skip it too, but only after giving it a thread's turn.

    Half of a typical file is such packets, so without them twice as many frames are decoded at once.
    """
    if codec.name != "h264" or not _FOUR_BYTE_LENGTHS.match(codec.extradata or b""):
        return False
    data, start = memoryview(packet), 0
    while start + 4 < len(data) and not data[start + 4] & _NAL_REF_IDC:
        start += 4 + int.from_bytes(data[start : start + 4])
    return start == len(data)


def _needed_packets(packets: Sequence[_Packet], wanted: set[int]) -> set[int]:
    """The places from each wanted frame back to a keyframe. One shown before its keyframe needs the previous one."""
    needed, earliest = set(), math.inf
    for place, (pts, is_keyframe, _) in reversed(list(enumerate(packets))):
        if pts in wanted:
            earliest = min(earliest, pts)
        if earliest < math.inf:
            needed.add(place)
        if is_keyframe and pts is not None and pts <= earliest:
            earliest = math.inf
    return needed


def _convert_all(shares: Sequence[Iterable[tuple[float, Any]]], rules: FrameRules, num_threads: int) -> Iterator[Frame]:
    """A thread of its own draws on each share, so that its decoder is still fed while the caller sends a result."""
    queues = [SimpleQueue[Future[Frame] | None]() for _ in shares]
    room, canvases = threading.Semaphore(num_threads), threading.local()

    def feed(frames: Iterable[tuple[float, Any]], converting: SimpleQueue[Future[Frame] | None]) -> None:
        try:
            for seconds, frame in frames:
                room.acquire()
                converting.put(future := converters.submit(_convert, frame, seconds, rules, canvases))
                future.add_done_callback(lambda _: room.release())
        finally:
            converting.put(None)

    with ThreadPoolExecutor(max(2, num_threads // 2)) as converters, ThreadPoolExecutor(len(shares)) as feeders:
        feeding = feeders.map(feed, shares, queues)
        for converting in queues:
            yield from (future.result() for future in iter(converting.get, None))
            next(feeding)  # Raises what its decoder did.


def _convert(frame: Any, seconds: float, rules: FrameRules, canvases: threading.local) -> Frame:
    """Each thread reuses one image, since faulting in a new one's pages takes longer than filling them."""
    image, size = getattr(canvases, "image", None), (frame.width, frame.height)
    if image is None or image.size != size:
        image = canvases.image = Image.new("RGB", size, None)
    image.frombytes(np.ascontiguousarray(frame.to_ndarray(format="rgb24", threads=1)).data)
    if frame.rotation:  # Phones store a portrait video on its side.
        image = image.rotate(frame.rotation, expand=True)
    return Frame(seconds, image_item(image, rules.budget, rules.token_side, max_bands=1))
