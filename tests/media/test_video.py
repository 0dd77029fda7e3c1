"""Video files and lists of frames, up to the pixels and times that the tower is given."""

import asyncio
import io
import resource
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from culet.text.media import child, video_files
from culet.text.media.attachments import MediaError, read_data
from culet.text.media.images import image_item
from culet.text.media.options import MediaOptions
from culet.text.media.pool import Allowance, DecodePool, MoreMemoryError
from culet.text.media.videos import FrameRules, read_frames
from tests.media.files import encoded, every_frame, filmed, noise, tone

av = pytest.importorskip("av")
RULES = FrameRules(num_frames=7, fps=None, budget=70, token_side=48, max_pixels=1 << 20)


def decode(data, rules=RULES, budget_bytes=1 << 30):
    return asyncio.run(DecodePool(budget_bytes).run(lambda allowance: video_files.decode_video(data, rules, allowance)))


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"x264-params": "keyint=8:open-gop=1:b-adapt=0"}),
        ("mp4", "libx264", {"first": -5}),
        ("mp4", "libx264", {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"}),
        ("mpegts", "libx264", {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"}),
        ("mov", "libx265", {"x265-params": "keyint=8:min-keyint=8:b-adapt=0:log-level=none:pools=none"}),
        ("webm", "libvpx", {"g": "9"}),
        ("webm", "libvpx-vp9", {"g": "9", "deadline": "realtime"}),
        ("matroska", "libx264", {"g": "5"}),
        ("mpegts", "libx264", {"g": "5"}),
        ("avi", "mpeg4", {"bf": "2"}),
        ("avi", "libx264", {}),
        ("mpeg", "mpeg2video", {"bf": "2"}),
        ("flv", "libx264", {}),
        ("gif", "gif", {}),
    ],
)
def test_skipping_gives_the_frames_that_decoding_all_does(container, codec, options):
    data = filmed(75, container, codec, 25, **options)
    frames = every_frame(data)
    indices = [index * len(frames) // 7 for index in range(7)]
    assert [(seconds, image.data) for seconds, image in decode(data)] == [
        (pytest.approx(index / 25), frames[index].tobytes()) for index in indices
    ]


def test_only_the_way_to_each_wanted_frame_is_decoded():
    times = [0, 2, 1, 5, 3, 4, 7, 6, 8, 9]  # The frames at 3 and 4 are shown before the keyframe that they follow.
    packets = [video_files._Packet(pts, pts in (0, 5, 8), True) for pts in times]
    needed = [sorted(video_files._needed_packets(packets, wanted)) for wanted in ({2, 9}, {7}, {3})]
    assert needed == [[0, 1, 8, 9], [3, 4, 5, 6], [0, 1, 2, 3, 4]]


def test_shares_end_only_at_keyframes():
    packets = [video_files._Packet(pts, pts % 10 == 0, True) for pts in range(50)]
    shares = [video_files._divide(packets, [0, 5, 9, 10, 31, 35, 49], most) for most in (1, 2, 9)]
    assert shares == [[[0, 5, 9, 10, 31, 35, 49]], [[0, 5, 9, 10], [31, 35, 49]], [[0, 5, 9], [10], [31, 35], [49]]]


def test_a_small_budget_takes_fewer_decoders_and_gives_the_same_frames(monkeypatch):
    monkeypatch.setattr(video_files, "_count_cores", lambda: 4)
    data = filmed(12, size=(640, 480), g="2", preset="ultrafast")

    def needed_bytes(most_bytes):
        with pytest.raises(MoreMemoryError) as raised:
            next(video_files._decode(data, RULES, Allowance(0, most_bytes=most_bytes)))
        return raised.value.needed_bytes

    least = needed_bytes(0)
    assert needed_bytes(least + 1) == least < needed_bytes(1 << 40)
    one, four = (list(video_files._decode(data, RULES, Allowance(most_bytes=most))) for most in (least, 1 << 40))
    assert one == four == decode(data)


def test_a_recording_that_begins_within_an_open_gop():
    whole = filmed(60, "mpegts", **{"x264-params": "keyint=14:open-gop=1:b-adapt=0:scenecut=0"})
    frames = every_frame(data := whole[len(whole) // 188 // 3 * 188 :])
    assert not all(packet.is_shown for packet in video_files._survey(data, RULES.max_pixels).packets)
    assert [image.data for _, image in decode(data)] == [frames[at * len(frames) // 7].tobytes() for at in range(7)]


def test_a_large_stack_limit_does_not_use_up_the_childs_memory():
    limits, data = resource.getrlimit(resource.RLIMIT_STACK), filmed(12)
    if limits[1] != resource.RLIM_INFINITY:
        pytest.skip("The stack's limit cannot be raised.")
    child._close_idle()
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 30, limits[1]))
    try:
        assert len(decode(data)) == RULES.num_frames
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, limits)


def test_recordings_with_different_settings_in_one_track():
    first, second = filmed(20, "flv", g="2", bf="0"), filmed(30, "flv", first=20, g="2", bf="0", coder="cavlc")
    frames = every_frame(data := first + second[13:])  # Without its header. No sampled frame is near the joint.
    expected = [frames[index * 50 // 3].tobytes() for index in range(3)]
    assert [image.data for _, image in decode(data, replace(RULES, num_frames=3))] == expected


@pytest.mark.parametrize(("container", "drops"), [("mp4", True), ("matroska", True), ("mpegts", False)])
def test_only_frames_that_the_decoder_would_skip_are_kept_from_it(container, drops):
    with av.open(io.BytesIO(filmed(30, container, **{"x264-params": "b-adapt=0:slices=2"}))) as file:
        codec, packets = file.streams.video[0].codec_context, list(file.demux(video=0))
        codec.skip_frame = "NONREF"
        skipped = {each.pts for each in packets[:-1]} - {frame.pts for each in packets for frame in codec.decode(each)}
        dropped = {each.pts for each in packets[:-1] if video_files._is_disposable(each, codec)}
    assert len(skipped) > 10 and dropped == (skipped if drops else set())


def test_conversion_keeps_the_order_of_frames_and_the_decoders_error():
    sizes = [(1000, 600), (1000, 600), (50, 34), (1000, 600), (50, 34)]  # A stream may change its size.
    images = [noise(*size, seed) for seed, size in enumerate(sizes)]

    def frames():
        yield from enumerate(map(av.VideoFrame.from_image, images))
        raise MediaError("is cut short")

    converted = video_files._convert_all([frames()], RULES, 2)
    assert [next(converted) for _ in images] == [(at, image_item(each, 70, 48)) for at, each in enumerate(images)]
    with pytest.raises(MediaError, match="cut short"):
        next(converted)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phone_held_upright_gives_upright_frames(turns):
    data = filmed(1, rotation=90 * turns)
    assert decode(data)[0].image.data == np.rot90(every_frame(data)[0], turns).tobytes()


def test_frames_from_python_are_sampled_as_a_file_is():
    frames = np.stack(every_frame(data := filmed(30, rate=24)))
    for given in frames, list(frames), list(map(Image.fromarray, frames)), (frames, {"fps": np.float32(24)}):
        (attachment,) = read_data({"video": given}, MediaOptions())
        assert list(read_frames(attachment.source, RULES, Allowance())) == decode(data)
    for given, complaint in [
        ([], "has no frames"),
        (noise(4, 4), "frames in a list"),
        ((frames, {"fps": 0}), "cannot have 0 frames a second"),
        ((frames, {"frames_indices": [1]}), "30 frames and 1 frames_indices"),
        ((frames, {"frames_indices": "x"}), "metadata that is not valid"),
    ]:
        with pytest.raises(MediaError, match=complaint):
            list(read_frames(given, RULES, Allowance()))


def test_a_list_of_frames_is_charged_for_them_all():
    rules, frames = FrameRules(4096, None, 70, 48, 1 << 20), [noise(4, 4)] * 4096
    with pytest.raises(MediaError, match="--max-decode-bytes"):
        asyncio.run(DecodePool(2 << 30).run(lambda allowance: list(read_frames(frames, rules, allowance))))


def test_a_bad_file_is_refused_by_its_cause():
    large = filmed(1, size=(1280, 832), preset="ultrafast")
    for data, complaint in [
        (b"", "is damaged, or is not MP4"),
        (filmed(40)[:-600], "is damaged, or is not MP4"),
        (filmed(1, "avi", "mpeg4")[:-200], "cut short"),
        (filmed(2) * 2, "joined end to end"),
        (encoded(tone(0.1), 16_000, "mp4", "aac"), "has no video track"),
        (large, "has 1280x832 pixels; --max-image-pixels"),
    ]:
        with pytest.raises(MediaError, match=complaint):
            decode(data)
    with pytest.raises(MediaError, match="--max-decode-bytes"):
        decode(large, FrameRules(7, None, 70, 48, 1 << 30), 64 << 20)


def test_a_file_cannot_make_the_decoder_open_another(host, tmp_path):
    host.image = segment = filmed(3, "mpegts")
    (path := tmp_path / "other.ts").write_bytes(segment)
    for target in path, f"file://{path}", f"{host.url}/other.ts":
        for playlist in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile '{target}'\n",
        ):
            with pytest.raises(MediaError, match="is not MP4"):
                decode(playlist.encode())
    assert not host.paths
