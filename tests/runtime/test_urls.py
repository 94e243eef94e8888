"""URLs are printed and saved without their secrets."""

import re

import pytest

from segrun.sources import Input
from segrun.sources.urls import redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://camera/live/SECRETKEY", "rtsp://camera/***HASH"),
        ("rtsp://camera/SECRETKEY.mp4", "rtsp://camera/***HASH"),
        ("https://host/SECRETKEY/index.m3u8", "https://host/***HASH"),
        ("rtsp://camera:554/live/SECRET@KEY", "rtsp://***"),
        ("rtsp://camera:554", "rtsp://camera:554"),
        ("rtsp://me:p@ss/w#rd@camera:554/a", "rtsp://camera:554/***HASH"),
        ("'rtsp://me:secret@camera/a'", "'rtsp://camera/***HASH"),
        ("rtsp://me:123/456@camera/a", "rtsp://***/***HASH"),
        ("rtsp://me:a&b?c@camera/a?token", "rtsp://camera/***HASH"),
        ("rtsp://camera/user=me_password=x_channel=1", "rtsp://camera/***HASH"),
        ("http://camera:81/a?user=me&pwd=x&size=2", "http://camera:81/***HASH"),
        ("http://camera:81/a?user=me@home&pw=x", "http://camera:***"),
        ("http://camera/a?user=me@home&pw=x", "http://camera/***HASH"),
        ("https://token@host/a.mp4", "https://***@host/a.mp4"),
        ("https://me:secret@host/photos/a.JPG", "https://me:***@host/photos/a.JPG"),
        ("https://host/a.mp4?jwt=x&loginpas=y", "https://host/a.mp4?***"),
        ("photos/me:secret@a.jpg", "photos/me:secret@a.jpg"),
    ],
)
def test_secrets_are_redacted(url, expected):
    assert re.sub("[0-9a-f]{8}$", "HASH", Input(url, "url").source) == expected


def test_the_hash_identifies_the_path_and_reveals_no_password():
    assert redact_url("rtsp://camera/1") != redact_url("rtsp://camera/2")
    assert redact_url("rtsp://me:a@camera/1?pw=a") == redact_url("rtsp://me:b@camera/1?pw=b")
