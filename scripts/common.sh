# Set-up that the scripts share. Source it from the project's root.

print_message() { printf '%s\n' "$*" >&2; }
fail() { print_message "$@"; exit 1; }
has_command() { command -v "$1" >/dev/null 2>&1; }

run_as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

require_cargo() {
    has_command cargo || fail "cargo is missing: install Rust from https://rustup.rs"
}

install_redis() {
    if has_command apt-get; then
        run_as_root apt-get update -qq
        run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y redis-server
    elif has_command dnf; then
        run_as_root dnf install -y redis
    elif has_command apk; then
        run_as_root apk add redis
    elif has_command pacman; then
        run_as_root pacman -S --needed --noconfirm redis
    elif has_command brew; then
        brew install redis
    else
        fail "No known package manager: install Redis, or set REDIS_SERVER to a redis-server program."
    fi
}

require_redis() {
    if [ -n "${REDIS_SERVER:-}" ]; then
        has_command "$REDIS_SERVER" || fail "REDIS_SERVER is $REDIS_SERVER, which is not a program."
    elif ! has_command redis-server; then
        print_message "redis-server is missing: installing it with the system's package manager."
        install_redis >&2
    fi
}
