package cli_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// archive makes a tar archive whose regular files are full of "x".
func archive(t *testing.T, headers ...tar.Header) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, header := range headers {
		header.Mode = 0o755
		rig.Check(t, w.WriteHeader(&header))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(header.Size)))
		rig.Check(t, err)
	}
	rig.Check(t, w.Close())
	return out.Bytes()
}

func gzipped(t *testing.T, data []byte) []byte {
	t.Helper()
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	rig.Check(t, err)
	rig.Check(t, w.Close())
	return out.Bytes()
}

func TestArchivesGoBothWaysWithOrdinaryTar(t *testing.T) {
	sandbox.NeedTools(t, "tar", "gzip", "diff")
	n := startNode(t)
	n.shell(`
		mkdir -p old/sub out
		head -c 3000000 /dev/urandom >old/sub/data
		ln old/sub/data old/hard
		ln -s /nowhere old/soft
		truncate -s 50M old/holes
		tar -C old --xattrs --sparse -cz . | hostpath-csi volume import moved --size 1G
		hostpath-csi volume export moved | tar -C out -x
		diff -r --no-dereference old out

		hostpath-csi volume export moved moved.tar
		hostpath-csi volume import again moved.tar
		hostpath-csi volume mount again mnt
		diff -r --no-dereference old mnt
		[ mnt/hard -ef mnt/sub/data ]
		[ "$(stat -c %a moved.tar)" = 600 ] && [ "$(stat -c %s moved.tar)" -lt 4000000 ]`)
	n.logged("Import", "again", n.inspect("again").ID)
}

func TestRawBlockGoesThroughAnArchive(t *testing.T) {
	sandbox.NeedRoot(t)
	n := startNode(t)
	n.shell(`
		head -c 1M /dev/urandom >bytes
		hostpath-csi volume create raw --block --size 16MiB
		hostpath-csi volume mount raw dev
		dd if=bytes of=dev conv=fsync
		hostpath-csi volume unmount raw
		[ ! -e dev ]
		hostpath-csi volume export raw | hostpath-csi volume import copy --block
		hostpath-csi snapshot create copy first
		hostpath-csi volume create clone --from first
		hostpath-csi volume mount clone dev
		[ "$(blockdev --getsize64 dev)" = 16777216 ]
		cmp -n 1048576 bytes dev
		hostpath-csi volume unmount clone`)
}

func TestBadArchiveLeavesNoVolumeAndWritesNothingOutside(t *testing.T) {
	n := startNode(t)
	outside := n.path("outside")
	write(t, filepath.Join(outside, "victim"), "untouched")
	file := func(name string) tar.Header { return tar.Header{Name: name, Size: 600} }
	link := func(kind byte, name, to string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: to}
	}
	up := strings.Repeat("../", 20) + outside
	good := archive(t, file("a"), file("b"))
	badSum := gzipped(t, good)
	badSum[len(badSum)-6] ^= 1
	for name, data := range map[string][]byte{
		"empty":                 nil,
		"no archive":            bytes.Repeat([]byte("text "), 500),
		"cut in a header":       good[:1536+100],
		"cut in a file":         good[:700],
		"cut between files":     good[:1536],
		"cut before the end":    good[:len(good)-1024],
		"gzip cut off":          gzipped(t, good)[:len(badSum)-4],
		"gzip damaged":          badSum,
		"zstd":                  []byte("\x28\xb5\x2f\xfd and more"),
		"dot-dot":               archive(t, file("a"), file(up+"/victim")),
		"through a link":        archive(t, link(tar.TypeSymlink, "l", outside), file("l/victim")),
		"through a link upward": archive(t, link(tar.TypeSymlink, "l", up), file("l/new")),
		"hard link outside":     archive(t, link(tar.TypeLink, "h", up+"/victim"), file("h")),
		"hard link by a link":   archive(t, link(tar.TypeSymlink, "l", outside), link(tar.TypeLink, "h", "l/victim")),
		"larger than the size":  archive(t, tar.Header{Name: "big", Size: 3 << 20}),
	} {
		rig.Check(t, os.WriteFile(n.path("in.tar"), data, 0o600))
		if result := n.run("volume", "import", "v", "in.tar", "--size", "1MiB"); result.code != exitInvalid && result.code != exitNoRoom {
			t.Fatalf("%s: %+v", name, result)
		}
		n.holdsNothing()
		entries, err := os.ReadDir(outside)
		if err != nil || len(entries) != 1 || read(t, filepath.Join(outside, "victim")) != "untouched" {
			t.Fatalf("%s wrote outside the volume: %v, %v", name, entries, err)
		}
	}
	rig.Check(t, os.WriteFile(n.path("in.tar"), good, 0o600))
	n.ok("volume", "import", "v", "in.tar")
}

func TestImportThatIsKilledLeavesNoVolume(t *testing.T) {
	n := startNode(t)
	cmd := n.command("volume", "import", "v")
	in, err := cmd.StdinPipe()
	rig.Check(t, err)
	rig.Check(t, cmd.Start())
	_, err = in.Write(archive(t, tar.Header{Name: "a", Size: 1 << 20})[:1<<19])
	rig.Check(t, err)
	sandbox.Await(t, "the import has begun", func() bool { return len(n.Entries("volumes")) > 0 })
	rig.Check(t, cmd.Process.Kill())
	_ = cmd.Wait()
	n.holdsNothing()
	n.create("v")
}

func TestImportNeverWritesIntoAVolumeOrPretendsTo(t *testing.T) {
	n := startNode(t)
	n.fill("notes", "mine")
	rig.Check(t, os.WriteFile(n.path("in.tar"), archive(t, tar.Header{Name: "file", Size: 1}), 0o600))
	n.fails(exitConflict, "exists", "volume", "import", "notes", "in.tar")
	n.holds("notes", "mine")
	n.fails(exitInvalid, "shorten", "volume", "import", strings.Repeat("x", 129), "in.tar")
}

func TestFailedExportLeavesNoFile(t *testing.T) {
	n := startNode(t)
	n.create("big")
	n.ok("volume", "mount", "big", "mnt")
	write(t, n.path("mnt/file"), strings.Repeat("x", 4<<20))
	rig.Check(t, os.Mkdir(n.path("small"), 0o755))
	rig.Check(t, syscall.Mount("tmpfs", n.path("small"), "tmpfs", 0, "size=1m"))
	write(t, n.path("small/old.tar"), "last week's")

	n.fails(exitFailed, "no space", "volume", "export", "big", "small/new.tar")
	n.fails(exitConflict, "--force", "volume", "export", "big", "small/old.tar")
	n.fails(exitFailed, "no space", "volume", "export", "big", "small/old.tar", "--force")
	if entries, _ := os.ReadDir(n.path("small")); len(entries) != 1 || read(t, n.path("small/old.tar")) != "last week's" {
		t.Errorf("left %v", entries)
	}
}

func TestInterruptedExportLeavesNoFile(t *testing.T) {
	n := startNode(t)
	n.fill("big", strings.Repeat("x", 64<<20))
	rig.Check(t, os.Mkdir(n.path("out"), 0o755))
	saved := func() []os.DirEntry {
		entries, _ := os.ReadDir(n.path("out"))
		return entries
	}
	cmd := n.command("volume", "export", "big", "out/big.tar")
	rig.Check(t, cmd.Start())
	sandbox.Await(t, "the export has begun", func() bool { return len(saved()) > 0 })
	n.Signal(syscall.SIGSTOP)
	defer n.Signal(syscall.SIGCONT)
	_ = cmd.Process.Signal(syscall.SIGTERM)
	// On a fast machine it may have finished, and then the file must be whole.
	if cmd.Wait() == nil {
		sandbox.Run(t, "tar", "-tf", n.path("out/big.tar"))
	} else if left := saved(); len(left) > 0 || cmd.ProcessState.ExitCode() != 130 {
		t.Errorf("%v, and left %v", cmd.ProcessState, left)
	}
}

func TestExportOfChangingDataFailsAndCannotBeImported(t *testing.T) {
	n := startNode(t)
	n.fill("busy", strings.Repeat("x", 64<<20))
	exportWhileWriting := func(args ...string) error {
		cmd := n.command(append([]string{"volume", "export", "busy"}, args...)...)
		out, err := cmd.StdoutPipe()
		rig.Check(t, err)
		rig.Check(t, cmd.Start())
		saved, err := os.Create(n.path("out.tar"))
		rig.Check(t, err)
		// Nothing more is read meanwhile, so the export is held up in the middle of the file.
		_, err = io.CopyN(saved, out, 1)
		rig.Check(t, err)
		sandbox.Run(t, "truncate", "-s", "+1", n.path("busy/file"))
		_, err = io.Copy(saved, out)
		rig.Check(t, err)
		rig.Check(t, saved.Close())
		return cmd.Wait()
	}
	if exportWhileWriting() == nil {
		t.Fatal("the export of a changing file succeeded")
	}
	n.fails(exitInvalid, "archive", "volume", "import", "copy", "out.tar")
	rig.Check(t, exportWhileWriting("--fuzzy"))
	n.ok("volume", "import", "copy", "out.tar")
}
