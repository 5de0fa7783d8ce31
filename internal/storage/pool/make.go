package pool

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
)

// CheckTools returns what this machine lacks to make, mount and grow a pool.
func CheckTools() error {
	var lacks []string
	for _, tool := range []struct{ program, pkg string }{{"mkfs.xfs", "xfsprogs"}, {"xfs_growfs", "xfsprogs"}, {"mount", "util-linux"}, {"blkid", "util-linux"}} {
		if _, err := exec.LookPath(tool.program); err != nil {
			lacks = append(lacks, fmt.Sprintf("%s is not on the driver's PATH: install %s", tool.program, tool.pkg))
		}
	}
	if err := loop.Available(); err != nil {
		lacks = append(lacks, err.Error())
	}
	if len(lacks) > 0 {
		return errors.New(strings.Join(lacks, "; "))
	}
	return nil
}

// Make makes the file, whole or not at all. It is only for a pool whose plan says so.
func (p Pool) Make(want Want) error {
	id, err := uuid.Parse(want.State)
	if err == nil {
		fault.Point("pool.make.before")
		err = durable.MkdirAll(Home(p.HostDir))
	}
	if err == nil {
		err = durable.Replace(p.File(), func(temporary string) error { return p.format(temporary, id, want.Bytes) })
	}
	if err != nil {
		return fmt.Errorf("its file %s could not be made (%w): remove the cause, or give it another disk, and restart the driver", p.File(), err)
	}
	fault.Point("pool.make.after")
	return nil
}

func (p Pool) format(temporary string, id uuid.UUID, bytes int64) error {
	file, err := os.OpenFile(temporary, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := filesystem.WriteInPlace(file); err != nil {
		return err
	}
	if err := fault.Error("pool.make.created"); err != nil {
		return err
	}
	if err := lengthen(file, 0, bytes); err != nil {
		return err
	}
	if err := filesystem.ReflinkXFS(id).Make(context.Background(), temporary, false, filesystem.DirectSector(Home(p.HostDir))); err != nil {
		return err
	}
	if err := fault.Error("pool.make.formatted"); err != nil {
		return err
	}
	// The rename that follows would replace a file that the operator has brought back meanwhile.
	if !fspath.IsAbsent(p.File()) {
		return fs.ErrExist
	}
	return nil
}

// lengthen changes the length last, so that neither a failure nor a power cut leaves a part without its blocks.
func lengthen(file *os.File, from, to int64) error {
	err := filesystem.FillHoles(file, to)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return errors.New("its disk's filesystem cannot allocate space ahead")
	}
	if err == nil {
		err = file.Sync()
	}
	if err == nil {
		err = fault.Error("pool.file.allocated")
	}
	if err != nil {
		_ = file.Truncate(from) // Frees what was allocated past the end.
		return fmt.Errorf("allocate %s: %w", Size(to), err)
	}
	if err := file.Truncate(to); err != nil {
		return err
	}
	fault.Point("pool.file.lengthened")
	return nil
}

// writeTrace records on the host that the pool exists, and removes the operator's NAME.lost file. It writes nothing if
// both are done, so a frozen host does not hold up the start.
func (p Pool) writeTrace(f Found) error {
	// A killed driver may not have synced the rename, and a trace without the file would keep it from being made.
	if err := durable.Sync(Home(p.HostDir)); err != nil {
		return err
	}
	if f.DeclaredLost {
		if err := os.Remove(p.lostNote()); err != nil {
			return err
		}
		if err := durable.Sync(Home(p.HostDir)); err != nil {
			return err
		}
		fault.Point("pool.note.removed")
	}
	if !f.Traced {
		if err := os.WriteFile(p.trace(), nil, 0o600); err != nil {
			return err
		}
		fault.Point("pool.trace.written")
	}
	if err := durable.Sync(p.trace()); err != nil {
		return err
	}
	return durable.Sync(p.HostDir)
}
