package delta

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

// inMemory returns a directory on a small tmpfs, in which syncs cost nothing.
func inMemory(t testing.TB) string {
	t.Helper()
	sandbox.NeedMounts(t)
	dir := sandbox.Dir(t)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=16m"))
	return dir
}

// samples returns the whole of a small image, and that of a small tree.
func samples(t testing.TB, dir string) (image, directory []byte) {
	t.Helper()
	dir += "/sample"
	must(t, os.MkdirAll(dir+"/dir", 0o755))
	file := dir + "/dir/file"
	writeAt(t, file, []byte("after a hole"), 2*blockSize)
	must(t, os.Link(file, dir+"/link"), os.Symlink("..", dir+"/up"), unix.Mkfifo(dir+"/fifo", 0o600),
		unix.Setxattr(dir+"/dir", "system.posix_acl_default", acl(byte(os.Geteuid())), 0))
	return streamOf(t, "", file, 0), streamOf(t, "", dir, 0)
}

func recordsOf(t testing.TB, stream []byte) (records []record) {
	t.Helper()
	for in := newReader(bytes.NewReader(stream), new(buffer)); len(records) == 0 || records[len(records)-1].kind != end; {
		r, err := in.read()
		must(t, err)
		records = append(records, record{r.kind, r.number, bytes.Clone(r.payload)})
	}
	return records
}

// forge makes a stream of any records, with the right checksums.
func forge(t testing.TB, records ...record) []byte {
	t.Helper()
	var stream bytes.Buffer
	w := newWriter(&stream)
	for _, r := range records {
		must(t, w.write(r))
	}
	must(t, w.to.Flush())
	return stream.Bytes()
}

func TestAStreamThatIsCutOrDamagedAnywhereIsRefused(t *testing.T) {
	checkpointsEvery(t, 2*blockSize)
	dir := inMemory(t)
	image, directory := samples(t, dir)
	must(t, os.Mkdir(dir+"/tree", 0o755))
	for path, stream := range map[string][]byte{newImage(t, dir+"/image", nil): image, dir + "/tree": directory} {
		refuse := func(what string, at int, stream []byte) {
			if err := Apply(t.Context(), bytes.NewReader(stream), path, Options{}); !errors.Is(err, ErrDamaged) {
				t.Fatalf("%s: a stream with %s at %d gave %v", path, what, at, err)
			}
		}
		for at := range stream {
			refuse("a cut", at, stream[:at])
			flipped := bytes.Clone(stream)
			flipped[at] ^= 1 << (at % 8)
			refuse("a flipped bit", at, flipped)
		}
		at := 0
		for _, r := range recordsOf(t, stream) {
			next := at + headerSize + len(r.payload) + sumSize
			refuse("a lost record", at, slices.Concat(stream[:at], stream[next:]))
			refuse("a repeated record", at, slices.Concat(stream[:next], stream[at:]))
			at = next
		}
		must(t, Apply(t.Context(), bytes.NewReader(stream), path, Options{}))
	}
	// None of those attempts has left anything that the good stream does not put right.
	treetest.Of(t, dir+"/sample").Expect(t, dir+"/tree")
	wantEqual(t, dir+"/sample/link", dir+"/image", true)
}

func TestErrorsOfOthersAreReturnedAsTheyAre(t *testing.T) {
	checkpointsEvery(t, blockSize)
	dir := inMemory(t)
	stream, _ := samples(t, dir)
	path, failure := newImage(t, dir+"/image", nil), errors.New("failure")
	r, w := io.Pipe()
	must(t, r.CloseWithError(failure))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		name      string
		got, want error
	}{
		{"a read after the end", Apply(t.Context(), io.MultiReader(bytes.NewReader(stream), iotest.ErrReader(failure)), path, Options{}), failure},
		{"a checkpoint", Apply(t.Context(), bytes.NewReader(stream), path, Options{Checkpoint: func(int64) error { return failure }}), failure},
		{"a write", Send(t.Context(), w, "", path, 0), failure},
		{"a cancelled Apply", Apply(cancelled, bytes.NewReader(stream), path, Options{}), context.Canceled},
		{"a cancelled Send", Send(cancelled, io.Discard, "", dir+"/sample", 0), context.Canceled},
	} {
		if !errors.Is(c.got, c.want) || errors.Is(c.got, ErrDamaged) {
			t.Errorf("%s gave %v, want %v", c.name, c.got, c.want)
		}
	}
}

// confinement is a tree with links that lead out of it, to files that no stream may change.
type confinement struct {
	dir    string
	before treetest.Survey
}

func newConfinement(t testing.TB, dir string) confinement {
	t.Helper()
	must(t, os.MkdirAll(dir+"/outside/tree", 0o755))
	newImage(t, dir+"/outside/file", []byte("untouched"))
	c := confinement{dir: dir + "/outside"}
	c.before = c.outside(t)
	return c
}

func (c confinement) outside(t testing.TB) treetest.Survey {
	must(t, tree.Clear(context.Background(), c.dir+"/tree"))
	s := treetest.Of(t, c.dir)
	delete(s, "./tree")
	return s
}

func (c confinement) apply(t testing.TB, records []record) error {
	t.Helper()
	root := c.dir + "/tree"
	must(t, os.Symlink("..", root+"/up"), os.Symlink("../file", root+"/out"), os.WriteFile(root+"/file", []byte("inside"), 0o600))
	err := Apply(t.Context(), bytes.NewReader(forge(t, records...)), root, Options{})
	if after := c.outside(t); !maps.Equal(after, c.before) {
		t.Fatalf("the stream left its tree:\n got %v\nwant %v", after, c.before)
	}
	return err
}

func named(k kind, name string) record { return record{kind: k, payload: []byte(name)} }

// unsafeStreams gives records that would reach outside a confinement if names or links were followed.
func unsafeStreams(t testing.TB) map[string][]record {
	statusFor := func(kind uint32) record {
		payload, err := binary.Append(nil, order, fixedStatus{Kind: kind, Mode: 0o777})
		must(t, err)
		return record{kind: status, payload: payload}
	}
	begin, dirStatus := record{kind: beginTree, number: version}, statusFor(unix.S_IFDIR)
	overwrite := []record{{kind: rewrite, number: 1}, {data, 0, []byte("x")}, statusFor(unix.S_IFREG)}
	inRoot := func(first record, rest ...record) []record {
		return slices.Concat([]record{begin, named(enter, ""), first}, rest, []record{dirStatus, {kind: end}})
	}
	moving := func(sourceSteps int64, steps ...string) []record {
		records := []record{begin}
		for _, name := range steps {
			records = append(records, named(step, name))
		}
		return append(records, record{kind: move, number: sourceSteps}, record{kind: end})
	}
	return map[string][]record{
		"refused: the parent":                inRoot(named(enter, ".."), named(remove, "file"), dirStatus),
		"refused: a path for a name":         inRoot(named(remove, "../file")),
		"refused: writing through a link":    inRoot(named(oldFile, "out"), overwrite...),
		"refused: linking through a link":    inRoot(named(step, "up"), named(step, "file"), named(link, "new")),
		"refused: writing past the size":     inRoot(named(oldFile, "file"), overwrite[0], record{data, 1, []byte("x")}, overwrite[2]),
		"refused: moving to the parent":      moving(1, "file", "..", "file"),
		"refused: another version":           {{kind: beginTree, number: version + 1}, {kind: end}},
		"harmless: entering a link":          inRoot(named(enter, "up"), record{kind: prune}, dirStatus),
		"harmless: replacing a link":         inRoot(named(newFile, "out"), overwrite...),
		"harmless: linking to a link":        inRoot(named(step, "out"), named(link, "new")),
		"harmless: moving out through links": moving(1, "file", "up", "file"),
		"harmless: moving in through links":  moving(2, "up", "file", "new"),
	}
}

func TestApplyStaysInItsTree(t *testing.T) {
	c := newConfinement(t, inMemory(t))
	for name, records := range unsafeStreams(t) {
		if err := c.apply(t, records); errors.Is(err, ErrDamaged) != strings.HasPrefix(name, "refused") || err != nil && !errors.Is(err, ErrDamaged) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// FuzzApply gives the fuzzer records without checksums, which it could never get right: a kind, a signed byte for the
// number, a byte for the length, and the payload.
func FuzzApply(f *testing.F) {
	dir := inMemory(f)
	_, directory := samples(f, dir)
	for _, records := range append(slices.Collect(maps.Values(unsafeStreams(f))), recordsOf(f, directory)) {
		var input []byte
		for _, r := range records {
			input = append(append(input, byte(r.kind), byte(r.number), byte(len(r.payload))), r.payload...)
		}
		f.Add(input)
	}
	c := newConfinement(f, dir)
	f.Fuzz(func(t *testing.T, input []byte) {
		var records []record
		for len(input) >= 3 {
			stop := min(3+int(input[2]), len(input))
			records, input = append(records, record{kind(input[0]), int64(int8(input[1])), input[3:stop]}), input[stop:]
		}
		if err := c.apply(t, records); err == nil && records[len(records)-1].kind != end {
			t.Error("a stream without an end was accepted")
		}
	})
}
