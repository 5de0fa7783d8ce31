package tree

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// A Mirror keeps a copy of a tree up to date in rounds, each of which copies only the files that have changed. It goes
// by their ctime, which a workload cannot set. Nothing else may write to the copy.
type Mirror struct {
	// Settle is how long a file must have been left alone for its ctime to be trusted. A write stamps a file when it
	// begins, and its data arrives later.
	Settle time.Duration

	// sources has, by the inode number of a regular file in the copy, the file whose content it has.
	sources map[uint64]fileVersion
	// flagged has the files to which the last round has given flags.
	flagged []flaggedFile
}

type fileVersion struct {
	inode   inode
	changed int64
}

func versionOf(st *unix.Statx_t) fileVersion { return fileVersion{inodeOf(st), nanos(st.Ctime)} }

func (m *Mirror) isCurrent(copied, source *unix.Statx_t) bool {
	return kindOf(copied) == unix.S_IFREG && m.sources[copied.Ino] == versionOf(source)
}

// Update makes the directory to what Copy would make of from, and also gives its files their keptFlags. After a fuzzy
// round, the copy is good only as the start of another.
func (m *Mirror) Update(ctx context.Context, from, to string, options Options) (err error) {
	defer annotate(&err, "copy", from)
	source, err := OpenTree(from)
	if err != nil {
		return err
	}
	defer source.Close()
	copied, err := OpenTree(to)
	if err != nil {
		return err
	}
	defer copied.Close()
	for _, f := range m.flagged {
		if err := (flaggedFile{place: f.place}).setIn(copied); err != nil {
			return err
		}
	}
	m.flagged = nil
	if m.sources == nil || !stampsMappedWrites(source.fd) {
		m.sources = map[uint64]fileVersion{}
	}
	settled := time.Now().Add(-m.Settle).UnixNano()
	if err := waitForClockTick(ctx, settled, &source.stat); err != nil {
		return err
	}
	if err := m.sweep(ctx, copied, source); err != nil {
		return err
	}
	c := &copier{reader: newReader(ctx, options), root: copied.fd, rootStat: copied.stat, guard: newGuard(options.Floor, copied.fd)}
	var flagged []flaggedFile
	err = c.walk(from, walker{opens: true}, mirrorInto{copyInto{c, c.root}, m, settled, new(Links[*Place]), &flagged})
	if err != nil || options.Fuzzy {
		return err
	}
	// This comes last, since such a file takes no further link, and such a directory no entry.
	m.flagged = flagged
	for _, f := range flagged {
		if err := f.setIn(copied); err != nil {
			return err
		}
	}
	return nil
}

// stampsMappedWrites reports whether exposeMappedWrites is known to work on a file's filesystem.
func stampsMappedWrites(fd int) bool {
	var fs unix.Statfs_t
	err := unix.Fstatfs(fd, &fs)
	kind := uint32(fs.Type)
	return err == nil && (kind == unix.EXT4_SUPER_MAGIC || kind == unix.XFS_SUPER_MAGIC || kind == unix.BTRFS_SUPER_MAGIC)
}

// sweep removes all that is outdated from a directory of the copy. It comes before any copying, so that a file which
// has moved never takes its room twice. Directories lose their attributes, and so hand down no ACL to new files.
func (m *Mirror) sweep(ctx context.Context, copied, source *Node) error {
	if err := (Editor{}).SetAttributes(copied, &Attributes{Mode: 0o700}); err != nil {
		return err
	}
	return copied.List(func(l Listed) error {
		was, err := copied.Child(l.Name)
		if was == nil {
			return err
		}
		defer was.Close()
		is, _ := source.Child(l.Name) // What cannot be opened is copied anew, which reports the reason.
		defer is.Close()
		switch {
		case was.IsDir() && is.IsDir():
			return m.sweep(ctx, was, is)
		case is != nil && m.isCurrent(&was.stat, &is.stat):
			return ctx.Err()
		}
		return Editor{}.Remove(ctx, copied, l.Name)
	})
}

// mirrorInto is the visitor that adds what one directory of the copy lacks.
type mirrorInto struct {
	copyInto
	mirror     *Mirror
	settled    int64 // the latest ctime that is trusted
	firstNames *Links[*Place]
	flagged    *[]flaggedFile
}

func (m mirrorInto) noteFlags(e *entry) {
	if flags := e.stat.Attributes & keptFlags; flags != 0 && !e.mount && (handle{kind: e.kind()}).isOpen() {
		*m.flagged = append(*m.flagged, flaggedFile{e.place, uint32(flags)})
	}
}

func (m mirrorInto) directory(e *entry, descend func(visitor) error) error {
	m.noteFlags(e)
	return m.copyInto.directory(e, func(inner visitor) error {
		m.copyInto = inner.(copyInto)
		return descend(m)
	})
}

func (m mirrorInto) file(e *entry) error {
	if err := m.watch.note(e); err != nil {
		return err
	}
	m.noteFlags(e)
	name := e.place.name
	first, again := m.firstNames.meet(e, e.place)
	var copied unix.Statx_t
	if !again && statAt(m.dir, name, &copied) == nil && m.mirror.isCurrent(&copied, &e.stat) {
		return nil
	}
	_ = unix.Unlinkat(m.dir, name, 0) // If it stays, creating the file says so.
	if again {
		if err := createLink(m.dir, name, m.root, first.Names()); !m.options.Fuzzy {
			return err
		}
		return nil // Its first name may have become something else meanwhile.
	}
	isSettled := e.kind() == unix.S_IFREG && !e.mount && nanos(e.stat.Ctime) <= m.settled
	if isSettled {
		fd, err := reopen(e.fd, unix.O_RDONLY)
		if err != nil {
			return err
		}
		exposeMappedWrites(fd)
		closeFD(fd)
	}
	err := m.copyFile(e)
	// Even a failed copy may have got the inode number of an earlier one.
	if missing := statAt(m.dir, name, &copied); missing != nil {
		return m.explain(errors.Join(err, missing))
	}
	delete(m.mirror.sources, copied.Ino)
	if err == nil && isSettled {
		m.mirror.sources[copied.Ino] = versionOf(&e.stat)
	}
	return m.explain(err)
}
