package treetest

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Survey describes every file of a tree, by other means than the driver's own.
type Survey map[string]string

// Of returns the survey of a directory.
func Of(t testing.TB, dir string) Survey {
	t.Helper()
	s := Survey{}
	s.add(t, dir+"/.", ".", map[uint64]string{})
	delete(s, "./lost+found")
	return s
}

func (s Survey) add(t testing.TB, path, shown string, firstNames map[uint64]string) {
	var st unix.Stat_t
	must(t, unix.Lstat(path, &st))
	text := fmt.Sprintf("mode %o owner %d:%d device %d modified %v", st.Mode, st.Uid, st.Gid, st.Rdev, st.Mtim)
	buffer := make([]byte, 4096)
	n, err := unix.Llistxattr(path, buffer)
	must(t, err)
	for _, name := range slices.Sorted(strings.SplitSeq(string(buffer[:n]), "\x00")) {
		if name != "" && !strings.HasPrefix(name, "trusted.SGI") {
			n, err := unix.Lgetxattr(path, name, buffer)
			must(t, err)
			text += fmt.Sprintf(" %q=%x", name, buffer[:n])
		}
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		if firstNames[st.Ino] == "" {
			firstNames[st.Ino] = shown
		}
		text += fmt.Sprintf(" size %d links %d first %q", st.Size, st.Nlink, firstNames[st.Ino])
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFLNK:
		target, err := os.Readlink(path)
		must(t, err)
		text += " to " + target
	case unix.S_IFREG:
		file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOATIME, 0)
		must(t, err)
		sum := sha256.New()
		_, err = io.Copy(sum, file)
		must(t, err, file.Close())
		text += fmt.Sprintf(" sum %x", sum.Sum(nil))
	case unix.S_IFDIR:
		dir, err := os.Open(path)
		must(t, err)
		names, err := dir.Readdirnames(0)
		must(t, err)
		slices.Sort(names)
		for _, name := range names {
			s.add(t, fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name), shown+"/"+name, firstNames)
		}
		must(t, dir.Close())
	}
	s[shown] = text
}

// Expect ends the test unless a directory is as the survey says.
func (s Survey) Expect(t testing.TB, dir string) {
	t.Helper()
	got := Of(t, dir)
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if got[name] != s[name] {
			t.Fatalf("%q differs in %s:\n got %s\nwant %s", name, dir, got[name], s[name])
		}
	}
	if len(got) != len(s) {
		t.Fatalf("got %d files, want %d", len(got), len(s))
	}
}
