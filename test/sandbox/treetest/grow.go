// Package treetest makes random trees of files for tests, and compares trees.
package treetest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

// RealRoot reports whether the tests may give files to any user.
func RealRoot() bool {
	ids, _ := os.ReadFile("/proc/self/uid_map")
	return os.Geteuid() == 0 && strings.Contains(string(ids), "4294967295")
}

// ACL grants read access to the given user, in the kernel's format.
func ACL(uid byte) []byte {
	return []byte("\x02\x00\x00\x00\x01\x00\x07\x00\xff\xff\xff\xff\x02\x00\x04\x00" + string([]byte{uid}) + "\x00\x00\x00" +
		"\x04\x00\x05\x00\xff\xff\xff\xff\x10\x00\x05\x00\xff\xff\xff\xff\x20\x00\x00\x00\xff\xff\xff\xff")
}

// grower makes a random tree.
type grower struct {
	*rand.Rand
	t     testing.TB
	root  int
	count int
	// forTar leaves out what GNU tar cannot handle: sockets, and paths beyond PATH_MAX.
	forTar bool
}

// Grow fills a directory with a random tree of every kind of file and attribute. The same seed gives the same tree.
func Grow(t testing.TB, dir string, seed uint64, forTar bool) {
	t.Helper()
	root, err := unix.Open(dir, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	must(t, err)
	g := grower{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, root: root, forTar: forTar}
	must(t, os.WriteFile(filepath.Join(dir, "linked"), []byte("many names"), 0o644))
	g.fill(root, 0)
	if !forTar {
		g.nest(root, 40)
	}
	g.decorate(root, ".", unix.S_IFDIR)
	must(t, unix.Close(root))
}

func (g *grower) name() string {
	odd := []string{"a", "-rf", " ", "new\nline", "\xff\xfe", "ünï", "..x", "a=b%3D", `back\slash`, "*", strings.Repeat("n", 97), strings.Repeat("N", 250)}
	g.count++
	return fmt.Sprint(odd[g.IntN(len(odd))], g.count)
}

func (g *grower) bytes(n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(g.Uint32())
	}
	return data
}

func (g *grower) subdir(dir int, name string, fill func(int)) {
	must(g.t, unix.Mkdirat(dir, name, 0o700))
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	must(g.t, err)
	fill(fd)
	must(g.t, unix.Close(fd))
}

func (g *grower) nest(dir, levels int) {
	if levels == 0 {
		g.fill(dir, 3)
		return
	}
	g.subdir(dir, strings.Repeat("d", 200), func(fd int) { g.nest(fd, levels-1) })
}

func (g *grower) fill(dir, depth int) {
	kinds := []uint32{unix.S_IFREG, unix.S_IFREG, unix.S_IFREG, unix.S_IFLNK, unix.S_IFIFO}
	if depth < 3 {
		kinds = append(kinds, unix.S_IFDIR, unix.S_IFDIR, unix.S_IFDIR)
	}
	if !g.forTar {
		kinds = append(kinds, unix.S_IFSOCK)
	}
	if RealRoot() {
		kinds = append(kinds, unix.S_IFCHR, unix.S_IFBLK)
	}
	for range g.IntN(12) + 3 - depth {
		name, kind := g.name(), kinds[g.IntN(len(kinds))]
		switch kind {
		case unix.S_IFREG:
			g.file(dir, name)
		case unix.S_IFDIR:
			g.subdir(dir, name, func(fd int) { g.fill(fd, depth+1) })
		case unix.S_IFLNK:
			must(g.t, unix.Symlinkat([]string{"/nowhere", "../..", g.name()}[g.IntN(3)], dir, name))
		default:
			// Major 240 is set aside for local use, so opening such a node would fail.
			must(g.t, unix.Mknodat(dir, name, kind|0o600, int(unix.Mkdev(240, g.Uint32N(1<<18)))))
		}
		g.decorate(dir, name, kind)
		if (kind == unix.S_IFREG || kind != unix.S_IFDIR && !g.forTar) && g.IntN(5) == 0 {
			must(g.t, unix.Linkat(dir, name, g.root, g.name(), 0), unix.Linkat(g.root, "linked", dir, g.name(), 0))
		}
	}
}

func (g *grower) file(dir int, name string) {
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	must(g.t, err)
	file := os.NewFile(uintptr(fd), name)
	_, err = file.Write(g.bytes([]int{0, 1, 511, 512, 4096, 70_000, 300_000}[g.IntN(7)]))
	must(g.t, err)
	if g.IntN(3) == 0 {
		for range g.IntN(30) {
			_, err = file.WriteAt(g.bytes(g.IntN(9000)), g.Int64N(2<<20))
			must(g.t, err)
		}
		if g.IntN(2) == 0 {
			must(g.t, file.Truncate(2<<20+g.Int64N(1<<20)))
		}
	}
	must(g.t, file.Close())
}

func (g *grower) decorate(dir int, name string, kind uint32) {
	path := fmt.Sprintf("/proc/self/fd/%d/%s", dir, name)
	set := func(attribute string, value []byte) {
		if g.IntN(4) == 0 {
			must(g.t, unix.Lsetxattr(path, attribute, value, 0))
		}
	}
	if RealRoot() {
		ids := []int{0, 1000, 4_000_000}
		must(g.t, unix.Lchown(path, ids[g.IntN(3)], ids[g.IntN(3)]))
		set("trusted.note", g.bytes(10))
	}
	if kind == unix.S_IFREG || kind == unix.S_IFDIR {
		set("user.a=b%3D\n", g.bytes(g.IntN(300)+1))
		set("user.empty", nil)
		set("system.posix_acl_access", ACL(byte(os.Geteuid())))
	}
	if kind == unix.S_IFDIR && name != "." {
		set("system.posix_acl_default", ACL(byte(os.Geteuid())))
	}
	if kind == unix.S_IFREG && RealRoot() {
		set("security.capability", []byte("\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"))
	}
	if mode := g.Uint32N(0o10000); kind != unix.S_IFLNK {
		if !RealRoot() {
			mode |= 0o700 // The sandbox must be able to clean up.
		}
		must(g.t, unix.Chmod(path, mode))
	}
	when := unix.Timespec{Sec: g.Int64N(2e9) - 3e8, Nsec: g.Int64N(1e9)}
	must(g.t, unix.UtimesNanoAt(dir, name, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW))
}
