package plugincheck

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/fspath"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

const (
	mebibyte   = 1 << 20
	markerName = "plugin-check"
)

type volume struct {
	// request has the last accepted answer as its Path. A rejected one must never reach a delete.
	request hostvol.Request
	answer  hostvol.Answer
	found   storage
	// marker is the data that the volume must keep.
	marker []byte
}

// storage is what is at the path of an answer.
type storage struct {
	path     string // free of links
	device   bool
	inMemory bool
	born     unix.StatxTimestamp // of a directory, if its filesystem keeps that
	capacity int64               // of a device or a whole filesystem; else 0
}

func (c *checker) newVolume() *volume {
	id := uuid.NewString()
	size := (c.cfg.Bytes + mebibyte - 1) / mebibyte * mebibyte
	return &volume{request: hostvol.Request{
		ID: id, Name: "check-" + id[:8], Namespace: "default", Parameters: maps.Clone(c.cfg.Parameters),
		MinBytes: size, MaxBytes: size, VolumesDir: c.scratch.volumes(), Path: filepath.Join(c.scratch.volumes(), id),
	}}
}

func (c *checker) create(ctx context.Context, v *volume) error {
	answer, err := c.plugin.Create(ctx, v.request)
	if !errors.Is(err, hostvol.ErrDeclined) && !slices.Contains(c.made, v) {
		c.made = append(c.made, v)
	}
	if err != nil {
		return err
	}
	found, err := examine(answer.Path)
	if err == nil {
		err = c.checkPlace(v, found)
	}
	if err != nil {
		return fmt.Errorf("it answered with a bad path: %w", err)
	}
	v.request.Path, v.answer, v.found = filepath.Clean(answer.Path), answer, found
	return nil
}

func (c *checker) delete(ctx context.Context, v *volume) error {
	err := c.plugin.Delete(ctx, v.request)
	if err == nil {
		c.made = slices.DeleteFunc(c.made, func(other *volume) bool { return other == v })
	}
	return err
}

func examine(path string) (s storage, err error) {
	if !filepath.IsAbs(path) {
		return s, fmt.Errorf("%q is not absolute", path)
	}
	if s.path, err = filepath.EvalSymlinks(path); err != nil {
		return s, err
	}
	var st unix.Statx_t
	var fs unix.Statfs_t
	if err := errors.Join(unix.Statx(unix.AT_FDCWD, s.path, 0, unix.STATX_TYPE|unix.STATX_BTIME, &st), unix.Statfs(s.path, &fs)); err != nil {
		return s, fmt.Errorf("look at %q: %w", path, err)
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		s.born, s.inMemory = st.Btime, fs.Type == unix.TMPFS_MAGIC || fs.Type == unix.RAMFS_MAGIC
		if st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
			s.capacity = int64(fs.Blocks) * fs.Bsize
		}
		return s, nil
	case unix.S_IFBLK:
		device, err := os.Open(s.path)
		if err != nil {
			return s, err
		}
		s.device = true
		s.capacity, err = device.Seek(0, io.SeekEnd)
		return s, errors.Join(err, device.Close())
	}
	return s, fmt.Errorf("%q is neither a directory nor a block device", path)
}

func (c *checker) checkPlace(v *volume, found storage) error {
	for _, dir := range []string{c.scratch.volumes(), c.scratch.runs(), c.pluginDir} {
		if fspath.Within(dir, found.path) {
			return fmt.Errorf("%q is or holds the driver's directory %s: give each volume a directory of its own", found.path, dir)
		}
	}
	for _, other := range c.made {
		if path := other.found.path; other != v && path != "" && (fspath.Overlap(path, found.path)) {
			return fmt.Errorf("%q overlaps another volume: build the path from DHV_VOLUME_ID", found.path)
		}
	}
	// The check writes to the volume and has it deleted, which it must not do to someone's files.
	isOld := time.Unix(found.born.Sec, int64(found.born.Nsec)).Before(c.began)
	if isOld && !found.device && !c.scratch.holds(found.path) && found.path != v.found.path {
		entries, err := os.ReadDir(found.path)
		if err != nil || slices.ContainsFunc(entries, func(e os.DirEntry) bool { return e.Name() != "lost+found" }) {
			return fmt.Errorf("%q held files before the check began, so it is left alone: point the plugin at a new place", found.path)
		}
	}
	return nil
}

func (v *volume) String() string {
	kind := "a directory"
	if v.found.device {
		kind = "a block device"
	}
	if v.answer.Bytes == 0 {
		return kind + " with no size reported"
	}
	return kind + " of " + human(v.answer.Bytes)
}

// checkSize allows a tenth for a filesystem's overhead, as the driver does.
func (v *volume) checkSize() error {
	size, asked := v.answer.Bytes, v.request.MinBytes
	if v.found.device && (size == 0 || v.found.capacity < size) {
		size = max(v.found.capacity, 1)
	}
	switch {
	case size > 0 && size < asked-asked/10:
		return fmt.Errorf("it made %s where %s was asked for: make at least DHV_CAPACITY_MIN_BYTES", human(size), human(asked))
	case v.found.capacity > 0 && v.found.capacity < size/4:
		return fmt.Errorf("it reported %s, but the volume holds only %s: report the real size", human(size), human(v.found.capacity))
	}
	return nil
}

// mark puts data in the volume. A device that holds something already is only read.
func (v *volume) mark() error {
	path, flags := filepath.Join(v.found.path, markerName), os.O_CREATE|os.O_EXCL
	if v.found.device {
		path, flags = v.found.path, 0
		var err error
		if v.marker, err = v.read(); err != nil || len(bytes.Trim(v.marker, "\x00")) > 0 {
			return err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC|flags, 0o600)
	if err == nil {
		_, err = file.WriteString(rand.Text())
		err = errors.Join(err, file.Close())
	}
	if err == nil {
		v.marker, err = v.read()
	}
	if err != nil {
		return fmt.Errorf("the volume cannot be written: %w", err)
	}
	return nil
}

func (v *volume) read() ([]byte, error) {
	path := v.found.path
	if !v.found.device {
		path = filepath.Join(path, markerName)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(file, mebibyte))
	return data, errors.Join(err, file.Close())
}

func (v *volume) intact() bool {
	data, err := v.read()
	return err == nil && bytes.Equal(data, v.marker)
}
