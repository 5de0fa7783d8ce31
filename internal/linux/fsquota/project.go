package fsquota

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// A directory's project is the first free one of a few that follow from its name. So no list has to be
// kept, and a project that a workload or an administrator put on the directory is not mistaken for ours.
const (
	firstProject = 1 << 30 // far above those that people assign
	projectSpan  = 1 << 20 // XFS never frees a project's record, so they are kept close together
	candidates   = 64
)

// choosing is held from finding a project free until a directory is counted in it.
var choosing sync.Mutex

func firstCandidate(name string) uint32 {
	hash := fnv.New32a()
	_, _ = io.WriteString(hash, name)
	return firstProject + hash.Sum32()%projectSpan
}

// ownProject returns the project that we gave a directory, or 0.
func ownProject(entry *os.File) (uint32, error) {
	var attrs ioctl.Attributes
	if err := attrs.Get(entry); err != nil {
		return 0, fmt.Errorf("read its project: %w", err)
	}
	if first := firstCandidate(entry.Name()); attrs.Project < first || attrs.Project >= first+candidates {
		return 0, nil
	}
	return attrs.Project, nil
}

func (d disk) checkProjects() error {
	state := quotaStateRecord{version: stateVersion}
	err := quotactl(d, quotaState, 0, &state)
	if off := errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ESRCH); err != nil && !off {
		return err
	}
	if state.flags&projectsEnforced == 0 {
		device, err := d.device()
		if err != nil {
			device = "DEVICE"
		}
		if d.kind == XFS {
			return fmt.Errorf("XFS project quotas are off: unmount %s and mount it with \"-o prjquota\" "+
				"(for the root filesystem, boot with rootflags=prjquota)", device)
		}
		return fmt.Errorf("ext4 project quotas are off: unmount %[1]s, run \"tune2fs -O project,quota %[1]s\" "+
			"and mount it with \"-o prjquota\"", device)
	}
	// Setting a limit takes a privilege that reading the state does not.
	if _, err := d.readProject(firstProject); err != nil {
		return err
	}
	var attrs ioctl.Attributes
	if err := attrs.Get(d.dir); err != nil {
		return err
	}
	if attrs.Flags&inheritProject != 0 {
		// The kernel would refuse to move a volume to the trash beside it.
		return fmt.Errorf("it belongs to project %d, and projects don't nest: "+
			"run \"chattr -P -p 0\" on it, its parent and its siblings", attrs.Project)
	}
	return nil
}

func (d disk) readProject(project uint32) (quotaRecord, error) {
	var record quotaRecord
	if err := quotactl(d, quotaGet, project, &record); err != nil && !errors.Is(err, unix.ENOENT) {
		return record, fmt.Errorf("read the quota of project %d: %w", project, err)
	}
	return record, nil
}

func (d disk) writeLimit(project uint32, blocks uint64) error {
	if err := quotactl(d, quotaSet, project, &quotaRecord{hardBlocks: blocks, valid: validBlockLimits}); err != nil {
		return fmt.Errorf("set the quota of project %d: %w", project, err)
	}
	return nil
}

// claimProject puts a directory in a project that has neither limits nor files, not even in the trash.
func (d disk) claimProject(entry *os.File) (uint32, error) {
	choosing.Lock()
	defer choosing.Unlock()
	first := firstCandidate(entry.Name())
	for project := first; project < first+candidates; project++ {
		r, err := d.readProject(project)
		if err != nil {
			return 0, err
		}
		if r.hardBlocks|r.softBlocks|r.usedBytes|r.hardInodes|r.softInodes|r.usedInodes == 0 {
			return project, assign(entry, project, inheritProject)
		}
	}
	return 0, fmt.Errorf("projects %d to %d are all in use", first, first+candidates-1)
}

func (d disk) limitProject(entry *os.File, bytes uint64, exact bool) error {
	project, err := ownProject(entry)
	if err != nil {
		return err
	}
	var now quotaRecord
	if project == 0 {
		project, err = d.claimProject(entry)
	} else if err = assign(entry, project, inheritProject); err == nil {
		now, err = d.readProject(project)
	}
	if err != nil {
		return err
	}
	// Files that came back from a backup are in no project. The limit is set last, to mark this as done.
	if now.hardBlocks == 0 {
		if err := assignTree(entry, project); err != nil {
			return err
		}
	}
	blocks := (bytes + quotaBlockBytes - 1) / quotaBlockBytes
	if !exact && now.hardBlocks >= blocks {
		return nil
	}
	return d.writeLimit(project, blocks)
}

func assign(file *os.File, project, flags uint32) error {
	var attrs ioctl.Attributes
	err := attrs.Get(file)
	if err == nil && (attrs.Project != project || attrs.Flags&flags != flags) {
		attrs.Project, attrs.Flags = project, attrs.Flags|flags
		err = attrs.Set(file)
	}
	if err != nil {
		return fmt.Errorf("put %q in project %d: %w", file.Name(), project, err)
	}
	return nil
}

// assignTree puts the files and directories under dir in a project. Other kinds of file take no space.
func assignTree(dir *os.File, project uint32) error {
	entries, err := dir.ReadDir(-1)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !entry.IsDir() && !entry.Type().IsRegular() {
			continue
		}
		file, err := openIn(dir, entry.Name(), 0)
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EXDEV) {
			continue
		} else if err != nil {
			return fmt.Errorf("open %q: %w", entry.Name(), err)
		}
		if !entry.IsDir() {
			err = assign(file, project, 0)
		} else if err = assign(file, project, inheritProject); err == nil {
			err = assignTree(file, project)
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (d disk) measureProject(entry *os.File) (Usage, error) {
	project, err := ownProject(entry)
	if err != nil {
		return Usage{}, err
	} else if project == 0 {
		return Usage{}, errors.New("it has no project")
	}
	record, err := d.readProject(project)
	return Usage{
		LimitBytes: int64(record.hardBlocks * quotaBlockBytes),
		UsedBytes:  int64(record.usedBytes),
		UsedInodes: int64(record.usedInodes),
		FreeInodes: int64(d.stat.Ffree),
	}, err
}

func (d disk) clearProject(entry *os.File) error {
	if d.kind == "" {
		return nil
	}
	project, err := ownProject(entry)
	if err != nil || project == 0 {
		return err
	}
	// With quotas off there is no limit to be reached, and that must not keep a volume from being deleted.
	if err := d.writeLimit(project, 0); err != nil && d.checkProjects() == nil {
		return err
	}
	return nil
}
