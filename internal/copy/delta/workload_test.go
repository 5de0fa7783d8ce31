package delta

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/fsquota"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func newSubvolume(t testing.TB, path string) string {
	t.Helper()
	sandbox.Run(t, "btrfs", "subvolume", "create", path)
	return path
}

func snapshot(t testing.TB, from, to string) string {
	t.Helper()
	must(t, fsquota.Snapshot(from, to))
	return to
}

// acl grants read access to the given user, in the kernel's format.
func acl(uid byte) []byte {
	return []byte("\x02\x00\x00\x00\x01\x00\x07\x00\xff\xff\xff\xff\x02\x00\x04\x00" + string([]byte{uid}) + "\x00\x00\x00" +
		"\x04\x00\x05\x00\xff\xff\xff\xff\x10\x00\x05\x00\xff\xff\xff\xff\x20\x00\x00\x00\xff\xff\xff\xff")
}

// workload changes a tree at random. It has few names, so that they often pass from one file to another.
type workload struct {
	dice
	t                testing.TB
	dirs, files, all []string
}

func (d dice) work(t testing.TB, root string, changes int) {
	t.Helper()
	for range changes {
		w := workload{dice: d, t: t}
		must(t, filepath.WalkDir(root, func(path string, e fs.DirEntry, err error) error {
			if w.all = append(w.all, path); e.IsDir() {
				w.dirs = append(w.dirs, path)
			} else if e.Type().IsRegular() {
				w.files = append(w.files, path)
			}
			return err
		}))
		w.change()
	}
}

func (w workload) pick(from ...string) string { return from[w.IntN(len(from))] }

func (w workload) name() string {
	return w.pick(w.dirs...) + "/" + w.pick("a", "b", "-rf", "new\nline", "\xff\xfe", "..x", strings.Repeat("N", 255))
}

func (w workload) freeName() string {
	name := w.name()
	must(w.t, os.RemoveAll(name))
	return name
}

// change ignores the errors of renames and links, many of which make no sense.
func (w workload) change() {
	switch choice := w.IntN(20); {
	case choice < 3 || len(w.files) == 0:
		must(w.t, os.WriteFile(w.freeName(), w.bytes([]int{0, 100, 5000, 20 * kib, 70 * kib, 1200 * kib}[w.IntN(6)]), 0o644))
	case choice < 5:
		_ = os.Mkdir(w.name(), 0o755)
	case choice < 8:
		// It hides the change from those who go by times.
		file := w.pick(w.files...)
		info, err := os.Stat(file)
		must(w.t, err)
		w.scribble(w.t, file, max(100, info.Size()))
		must(w.t, os.Chtimes(file, info.ModTime(), info.ModTime()))
	case choice < 11:
		_ = unix.Rename(w.pick(w.all...), w.name())
	case choice < 12:
		_ = unix.Renameat2(unix.AT_FDCWD, w.pick(w.all...), unix.AT_FDCWD, w.pick(w.all...), unix.RENAME_EXCHANGE)
	case choice < 15:
		_ = os.Link(w.pick(w.all...), w.name())
	case choice < 16:
		w.freeName()
	case choice < 17 && w.IntN(2) == 0:
		must(w.t, os.Symlink(w.pick("/nowhere", "..", "a"), w.freeName()))
	case choice < 17:
		kind := []uint32{unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK}[w.IntN(4)]
		// Major 240 is set aside for local use, so opening such a node would fail.
		must(w.t, unix.Mknod(w.freeName(), kind|0o600, int(unix.Mkdev(240, w.Uint32N(1000)))))
	default:
		w.decorate(w.pick(w.all...))
	}
}

// decorate ignores errors too, since not every kind of file takes every attribute.
func (w workload) decorate(path string) {
	xattrs := map[string][]byte{
		"user.a=b\n": w.bytes(w.IntN(300)), "trusted.note": w.bytes(10),
		"system.posix_acl_access": acl(byte(w.IntN(3))), "system.posix_acl_default": acl(byte(w.IntN(3))),
		"security.capability": []byte("\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"),
	}
	name := w.pick(slices.Sorted(maps.Keys(xattrs))...)
	switch w.IntN(7) {
	case 0:
		_ = os.Lchown(path, w.IntN(3)*1000, w.IntN(3)*1000)
	case 1:
		_ = unix.Fchmodat(unix.AT_FDCWD, path, w.Uint32N(0o10000), unix.AT_SYMLINK_NOFOLLOW)
	case 2:
		when := unix.Timespec{Sec: w.Int64N(2e9) - 3e8, Nsec: w.Int64N(1e9)}
		_ = unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
	case 3:
		for name := range xattrs {
			_ = unix.Lremovexattr(path, name)
		}
	default:
		_ = unix.Lsetxattr(path, name, xattrs[name], 0)
	}
}
