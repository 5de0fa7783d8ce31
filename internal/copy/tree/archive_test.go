package tree_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

func packed(t testing.TB, dir string) []byte {
	t.Helper()
	var archive bytes.Buffer
	must(t, tree.Pack(t.Context(), dir, &archive, tree.Options{}))
	return archive.Bytes()
}

func unpackFile(t *testing.T, path string) string {
	t.Helper()
	to := sandbox.Dir(t)
	archive, err := os.ReadFile(path)
	must(t, err, tree.Unpack(t.Context(), bytes.NewReader(archive), to, tree.Options{}))
	return to
}

func archiveOf(t testing.TB, headers ...tar.Header) []byte {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range headers {
		h.Mode, h.Uid, h.Gid = 0o777, os.Geteuid(), os.Getegid()
		must(t, w.WriteHeader(&h))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(h.Size)))
		must(t, err)
	}
	must(t, w.Close())
	return archive.Bytes()
}

func regular(name string) tar.Header { return tar.Header{Name: name, Size: 3} }

func directory(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeDir} }

func symlink(name, to string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: to}
}

func hardLink(name, to string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeLink, Linkname: to}
}

func TestGNUTarAndWeReadEachOther(t *testing.T) {
	sandbox.NeedTools(t, "tar")
	for seed := range uint64(4) {
		from, work := sandbox.Dir(t), sandbox.Dir(t)
		treetest.Grow(t, from, seed, true)
		want := treetest.Of(t, from)
		sandbox.Run(t, "tar", "-cSf", work+"/theirs", "--format=posix", "--xattrs", "--xattrs-include=*", "-C", from, ".")
		want.Expect(t, unpackFile(t, work+"/theirs"))

		// GNU tar sets a default ACL too early, and what is inside inherits it.
		shell(t, from, "find . -type d -exec setfattr -x system.posix_acl_default {} + 2>/dev/null || true")
		must(t, os.WriteFile(work+"/ours", packed(t, from), 0o600))
		shell(t, work, "mkdir to; tar -xpf ours --xattrs --xattrs-include='*' --delay-directory-restore -C to")
		treetest.Of(t, from).Expect(t, work+"/to")
	}
}

func TestGoReadsOurArchives(t *testing.T) {
	from := sandbox.Dir(t)
	treetest.Grow(t, from, 1, false)
	r, count := tar.NewReader(bytes.NewReader(packed(t, from))), 0
	for _, err := r.Next(); !errors.Is(err, io.EOF); _, err = r.Next() {
		must(t, err)
		count++
	}
	if want := len(treetest.Of(t, from)); count != want {
		t.Errorf("got %d entries, want %d", count, want)
	}
}

func TestOrdinaryArchivesAreAccepted(t *testing.T) {
	sandbox.NeedTools(t, "tar", "setfacl")
	work := sandbox.Dir(t)
	shell(t, work, `mkdir from; cd from; long=$(printf %090d 0); mkdir -p d/$long; echo deep >d/$long/$long; echo a >a; ln a d/b; ln -s a s
		for i in $(seq 40); do truncate -s $((i*64))K holes; echo $i >>holes; done; truncate -s 9M holes
		chmod 555 d/$long; find . -exec touch -h -d @1000 {} +; chmod 755 .`)
	want := treetest.Of(t, work+"/from")
	for _, arguments := range []string{
		".", "-S .", "--format=oldgnu -S .", "--format=ustar .", "--format=posix -S --sparse-version=0.0 .",
		"--format=posix -S --sparse-version=0.1 .", "--format=posix --pax-option=comment=global .", "-V label .",
		"-b 1 .", "-g ../snapshot .", ". a", "--no-recursion $(find . -type d) $(find . ! -type d)", "--no-recursion $(find . -depth)",
	} {
		t.Run(arguments, func(t *testing.T) {
			shell(t, work, "cd from; tar -cf ../archive "+arguments)
			want.Expect(t, unpackFile(t, work+"/archive"))
		})
	}
	t.Run("without directories", func(t *testing.T) {
		shell(t, work, "cd from; tar -cf ../archive d/b")
		if got := shell(t, unpackFile(t, work+"/archive"), "stat -c %a . d; cat d/b"); got != "700\n755\na" {
			t.Errorf("got %q", got)
		}
	})
	t.Run("ACLs as text", func(t *testing.T) {
		sandbox.NeedRoot(t)
		shell(t, work, "cd from; setfacl -m u:54321:rw,g:54322:x a; setfacl -dm u:54321:r d; tar -cf ../archive --acls .")
		treetest.Of(t, work+"/from").Expect(t, unpackFile(t, work+"/archive"))
	})
	shell(t, work, "chmod -R u+w .")
}

func escapes(outside string) map[string][]tar.Header {
	return map[string][]tar.Header{
		"dot dot":                  {regular("../outside/new")},
		"dot dot inside":           {directory("d"), regular("d/../../outside/new")},
		"dot dot as a directory":   {directory("..")},
		"absolute":                 {regular(outside + "/new")},
		"through a link":           {symlink("l", outside), regular("l/new")},
		"through a relative link":  {symlink("l", "../outside"), regular("l/new")},
		"link over a directory":    {directory("l"), symlink("l", outside), regular("l/new")},
		"link as the root":         {symlink(".", outside), regular("new")},
		"hard link out":            {hardLink("h", "../outside/f")},
		"hard link absolute":       {hardLink("h", outside+"/f")},
		"hard link through a link": {symlink("l", outside), hardLink("h", "l/f")},
		"hard link to nothing":     {hardLink("h", "absent")},
		"hard link to the root":    {hardLink("h", ".")},
		"endless nesting":          {regular(strings.Repeat("d/", 5000) + "f")},
		"endless name":             {regular(strings.Repeat("n", 300))},
	}
}

func TestHostileArchivesAreRefused(t *testing.T) {
	base := sandbox.Dir(t)
	shell(t, base, "mkdir outside; echo data >outside/f")
	want := treetest.Of(t, base+"/outside")
	for name, headers := range escapes(base + "/outside") {
		must(t, os.Mkdir(base+"/to", 0o700))
		if err := tree.Unpack(t.Context(), bytes.NewReader(archiveOf(t, headers...)), base+"/to", tree.Options{}); !errors.Is(err, tree.ErrBadArchive) {
			t.Errorf("%s: got %v", name, err)
		}
		want.Expect(t, base+"/outside")
		must(t, tree.Remove(t.Context(), base+"/to"))
	}
}

func TestADirectoryReplacesALinkWithoutFollowingIt(t *testing.T) {
	outside, to := sandbox.Dir(t), sandbox.Dir(t)
	want := treetest.Of(t, outside)
	must(t, tree.Unpack(t.Context(), bytes.NewReader(archiveOf(t, symlink("l", outside), directory("l"), regular("l/new"))), to, tree.Options{}))
	want.Expect(t, outside)
	shell(t, to, "[ ! -L l ] && [ -f l/new ]")
}

func TestAFileReplacesALinkWithoutFollowingIt(t *testing.T) {
	outside, to := sandbox.Dir(t), sandbox.Dir(t)
	shell(t, outside, "echo data >f")
	want := treetest.Of(t, outside)
	archive := archiveOf(t, symlink("l", outside+"/f"), hardLink("h", "l"), regular("l"), regular("h"))
	must(t, tree.Unpack(t.Context(), bytes.NewReader(archive), to, tree.Options{}))
	want.Expect(t, outside)
	if got := shell(t, to, "cat l h"); got != "xxxxxx" {
		t.Errorf("got %q", got)
	}
}

func TestUnpackStopsAtTheLimit(t *testing.T) {
	var empties []tar.Header
	for i := range 5000 {
		empties = append(empties, tar.Header{Name: fmt.Sprint(i)})
	}
	for name, headers := range map[string][]tar.Header{
		"data": {{Name: "a", Size: 600}, {Name: "b", Size: 401}}, "empty files": empties,
		"unlisted directories": {regular(strings.Repeat("d/", 1000) + "f")},
	} {
		err := tree.Unpack(t.Context(), bytes.NewReader(archiveOf(t, headers...)), sandbox.Dir(t), tree.Options{Limit: 1000})
		if !errors.Is(err, tree.ErrTooLarge) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAnArchiveMustEndProperly(t *testing.T) {
	from, to := sandbox.Dir(t), sandbox.Dir(t)
	shell(t, from, "mkdir d; head -c 2048 /dev/zero >d/zeros; truncate -s 1M holes; echo x >>holes")
	whole := packed(t, from)
	bad := [][]byte{bytes.Repeat(whole, 2), bytes.Replace(whole, []byte("d/zeros"), []byte("d/Zeros"), 1), whole[:len(whole)-1]}
	for cut := 0; cut < len(whole); cut += 128 {
		bad = append(bad, whole[:cut])
	}
	for _, archive := range bad {
		if err := tree.Unpack(t.Context(), bytes.NewReader(archive), to, tree.Options{}); !errors.Is(err, tree.ErrBadArchive) {
			t.Errorf("%d of %d bytes: got %v", len(archive), len(whole), err)
		}
		must(t, tree.Clear(t.Context(), to))
	}
	mismatch := errors.New("checksum mismatch")
	err := tree.Unpack(t.Context(), io.MultiReader(bytes.NewReader(whole), iotest.ErrReader(mismatch)), to, tree.Options{})
	if !errors.Is(err, mismatch) {
		t.Errorf("a transport's last word was lost: got %v", err)
	}
}

// touching changes a file whenever it is written to.
type touching struct {
	bytes.Buffer
	path string
}

func (w *touching) Write(data []byte) (int, error) {
	if err := os.Truncate(w.path, 1); err != nil {
		return 0, err
	}
	return w.Buffer.Write(data)
}

func TestAFailedPackCannotBeUnpacked(t *testing.T) {
	for fuzzy, want := range map[bool][2]error{false: {tree.ErrChanged, tree.ErrBadArchive}, true: {}} {
		from := sandbox.Dir(t)
		shell(t, from, "head -c 1M /dev/zero >f")
		archive := &touching{path: from + "/f"}
		packing := tree.Pack(t.Context(), from, archive, tree.Options{Fuzzy: fuzzy})
		unpacking := tree.Unpack(t.Context(), archive, sandbox.Dir(t), tree.Options{})
		if !errors.Is(packing, want[0]) || !errors.Is(unpacking, want[1]) {
			t.Errorf("fuzzy %v: got %v, then %v", fuzzy, packing, unpacking)
		}
	}
}

// FuzzUnpack checks that no stream reaches outside the destination or past the limit.
func FuzzUnpack(f *testing.F) {
	base := sandbox.Dir(f)
	shell(f, base, `mkdir -p outside seed/d; echo data >outside/f; cd seed; truncate -s 1M holes; echo x >>holes; ln holes d/h; ln -s d s; mkfifo p`)
	f.Add(packed(f, base+"/seed"))
	f.Add([]byte(shell(f, base, "tar -cS -b1 -C seed .")))
	for name, headers := range escapes("../outside") {
		if !strings.HasPrefix(name, "endless") {
			f.Add(archiveOf(f, headers...))
		}
	}
	want := treetest.Of(f, base+"/outside")
	f.Fuzz(func(t *testing.T, archive []byte) {
		const limit = 64 << 10
		archive = withChecksums(archive)
		must(t, os.Mkdir(base+"/to", 0o700))
		_ = tree.Unpack(t.Context(), bytes.NewReader(archive), base+"/to", tree.Options{Limit: limit})
		if usage, _ := tree.Measure(t.Context(), base+"/to"); usage.Bytes > 32<<20 {
			t.Errorf("the archive took up %d bytes", usage.Bytes)
		}
		must(t, tree.Remove(t.Context(), base+"/to"))
		want.Expect(t, base+"/outside")
		if entries, _ := os.ReadDir(base); len(entries) != 2 {
			t.Errorf("beside the destination are %v", entries)
		}
	})
}

// withChecksums repairs the headers of a mutated archive, so that the fuzzer gets past them.
func withChecksums(archive []byte) []byte {
	archive = bytes.Clone(archive)
	for rest := archive; len(rest) >= 512; rest = rest[512:] {
		if bytes.HasPrefix(rest[257:], []byte("ustar")) {
			copy(rest[148:], "        ")
			sum := 0
			for _, c := range rest[:512] {
				sum += int(c)
			}
			copy(rest[148:], fmt.Sprintf("%06o\x00", sum))
		}
	}
	return archive
}
