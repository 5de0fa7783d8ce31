package tree_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

type imageTransfer func(ctx context.Context, from, to *os.File, options tree.Options) error

func streamImage(ctx context.Context, from, to *os.File, options tree.Options) error {
	var archive bytes.Buffer
	if err := tree.PackImage(ctx, from, &archive, options); err != nil {
		return err
	}
	return tree.UnpackImage(ctx, &archive, to, options)
}

func imagesBothWays(t *testing.T, test func(t *testing.T, move imageTransfer)) {
	for name, move := range map[string]imageTransfer{"copy": tree.CopyImage, "stream": streamImage} {
		t.Run(name, func(t *testing.T) { test(t, move) })
	}
}

func open(t *testing.T, path string) *os.File {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	must(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func contents(t *testing.T, file *os.File) []byte {
	t.Helper()
	data, err := os.ReadFile(file.Name())
	must(t, err)
	return data
}

func sparseImage(t *testing.T, dir string, size int64) *os.File {
	t.Helper()
	file, random := open(t, dir+"/sparse"), rand.New(rand.NewPCG(1, 2))
	for range 20 {
		_, err := file.WriteAt(bytes.Repeat([]byte("data"), random.IntN(3000)), random.Int64N(size-100_000))
		must(t, err)
	}
	must(t, file.Truncate(size))
	return file
}

func usedImage(t *testing.T, dir string, size int) *os.File {
	t.Helper()
	must(t, os.WriteFile(dir+"/used", bytes.Repeat([]byte{0xee}, size), 0o600))
	return open(t, dir+"/used")
}

func device(t *testing.T, file *os.File) *os.File {
	t.Helper()
	sandbox.NeedRoot(t)
	return open(t, shell(t, filepath.Dir(file.Name()), "losetup --find --show "+filepath.Base(file.Name())+" 2>/dev/null"))
}

func expectImage(t *testing.T, move imageTransfer, from, to *os.File) {
	t.Helper()
	want, before := contents(t, from), contents(t, to)
	want = append(want, before[min(len(want), len(before)):]...)
	must(t, move(t.Context(), from, to, tree.Options{}))
	if !bytes.Equal(contents(t, to), want) {
		t.Errorf("%s is not %s followed by what it held", to.Name(), from.Name())
	}
}

func TestAnImageReplacesWhatAFileHeld(t *testing.T) {
	imagesBothWays(t, func(t *testing.T, move imageTransfer) {
		for _, size := range []int{0, 1<<20 + 7, 6 << 20} {
			dir := sandbox.Dir(t)
			to := usedImage(t, dir, size)
			expectImage(t, move, sparseImage(t, dir, 4<<20+13), to)
			if got := allocated(t, to.Name()); got > 3<<20 {
				t.Errorf("the copy takes up %d bytes", got)
			}
		}
	})
}

func TestImagesMoveBetweenDevicesAndFiles(t *testing.T) {
	imagesBothWays(t, func(t *testing.T, move imageTransfer) {
		dir := sandbox.Dir(t)
		from, to := sparseImage(t, dir, 4<<20+13), device(t, usedImage(t, dir, 6<<20))
		expectImage(t, move, from, to)
		expectImage(t, move, device(t, from), device(t, usedImage(t, sandbox.Dir(t), 6<<20)))
		back := open(t, dir+"/back")
		expectImage(t, move, to, back)
		if got := allocated(t, back.Name()); got > 3<<20 {
			t.Errorf("the copy of a device takes up %d bytes", got)
		}
		if err := move(t.Context(), from, device(t, usedImage(t, sandbox.Dir(t), 1<<20)), tree.Options{}); !errors.Is(err, tree.ErrTooLarge) {
			t.Errorf("into a small device: got %v", err)
		}
	})
}

func TestReservedSpaceStaysReserved(t *testing.T) {
	imagesBothWays(t, func(t *testing.T, move imageTransfer) {
		to := open(t, sandbox.Disk(t, "ext4", 32<<20)+"/thick")
		must(t, unix.Fallocate(int(to.Fd()), 0, 0, 8<<20), move(t.Context(), sparseImage(t, sandbox.Dir(t), 8<<20), to, tree.Options{}))
		if got := allocated(t, to.Name()); got < 8<<20 {
			t.Errorf("only %d bytes are left reserved", got)
		}
	})
}

func TestAnImageIsClonedWhereTheDiskCan(t *testing.T) {
	for _, filesystem := range []string{"xfs", "btrfs"} {
		disk := sandbox.Disk(t, filesystem, 320<<20)
		from, to := sparseImage(t, disk, 4<<20), usedImage(t, disk, 6<<20)
		expectImage(t, tree.CopyImage, from, to)
		sandbox.NeedTools(t, "filefrag")
		shell(t, disk, "filefrag -sv used | grep -q shared")
	}
}

func TestAWrittenImageFailsItsCopy(t *testing.T) {
	imagesBothWays(t, func(t *testing.T, move imageTransfer) {
		for _, kind := range []string{"file", "device"} {
			t.Run(kind, func(t *testing.T) {
				from, to := sparseImage(t, tmpfs(t, ""), 1<<20), open(t, sandbox.Dir(t)+"/to")
				if kind == "device" {
					from = device(t, from)
				}
				busy := hooked{t.Context(), func() {
					_, err := from.WriteAt([]byte("x"), 0)
					must(t, err)
				}}
				if err := move(busy, from, to, tree.Options{}); !errors.Is(err, tree.ErrChanged) {
					t.Errorf("got %v", err)
				}
				must(t, move(busy, from, to, tree.Options{Fuzzy: true}))
			})
		}
	})
}

func TestImageArchivesAreOrdinaryAndBounded(t *testing.T) {
	dir := sandbox.Dir(t)
	from, to := sparseImage(t, dir, 4<<20), open(t, dir+"/to")
	must(t, tree.PackImage(t.Context(), from, open(t, dir+"/ours"), tree.Options{}))
	shell(t, dir, "tar -xf ours; cmp volume.img sparse; tar -cSf theirs ./volume.img")
	must(t, tree.UnpackImage(t.Context(), open(t, dir+"/theirs"), to, tree.Options{Limit: 4 << 20}))
	shell(t, dir, "cmp to sparse")

	for _, err := range []error{
		tree.UnpackImage(t.Context(), open(t, dir+"/ours"), to, tree.Options{Limit: 4<<20 - 1}),
		tree.CopyImage(t.Context(), from, to, tree.Options{Limit: 4096}),
	} {
		if !errors.Is(err, tree.ErrTooLarge) {
			t.Errorf("got %v", err)
		}
	}
	whole := archiveOf(t, regular("volume.img"))
	for i, archive := range [][]byte{
		archiveOf(t), archiveOf(t, regular("other")), archiveOf(t, symlink("volume.img", "x")),
		archiveOf(t, regular("volume.img"), regular("volume.img")), whole[:1024], whole[:513],
	} {
		if err := tree.UnpackImage(t.Context(), bytes.NewReader(archive), to, tree.Options{}); !errors.Is(err, tree.ErrBadArchive) {
			t.Errorf("archive %d: got %v", i, err)
		}
	}
}
