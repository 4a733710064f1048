"""What a file's name says about it, in a folder or in an archive."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".avifs", ".heic", ".heif"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_clutter_folder(name: str) -> bool:
    return name in ("__MACOSX", "@eaDir", "lost+found") or (name[:1] == "." and name != "..")


def is_clutter_file(name: str) -> bool:
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db", "desktop.ini")


def is_clutter(path: str) -> bool:
    """Whether an operating system or a tool left this path, with forward slashes, behind."""
    *folders, name = path.split("/")
    return is_clutter_file(name) or any(map(is_clutter_folder, folders))
