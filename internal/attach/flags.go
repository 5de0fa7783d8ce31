package attach

import (
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

// attributes are the changes to one mount's MOUNT_ATTR flags.
type attributes struct {
	Set   uint64 `json:"set"`
	Clear uint64 `json:"clear"`
}

// then returns the effect of making the changes of next after these.
func (a attributes) then(next attributes) attributes {
	return attributes{Set: a.Set&^next.Clear | next.Set, Clear: a.Clear&^next.Set | next.Clear}
}

func (a attributes) readOnly() bool { return a.Set&unix.MOUNT_ATTR_RDONLY != 0 }

var mountFlags = map[string]attributes{
	"defaults": {}, "bind": {}, "rw": {},
	"ro":          {Set: unix.MOUNT_ATTR_RDONLY},
	"nodev":       {Set: unix.MOUNT_ATTR_NODEV},
	"dev":         {Clear: unix.MOUNT_ATTR_NODEV},
	"nosuid":      {Set: unix.MOUNT_ATTR_NOSUID},
	"suid":        {Clear: unix.MOUNT_ATTR_NOSUID},
	"noexec":      {Set: unix.MOUNT_ATTR_NOEXEC},
	"exec":        {Clear: unix.MOUNT_ATTR_NOEXEC},
	"nodiratime":  {Set: unix.MOUNT_ATTR_NODIRATIME},
	"diratime":    {Clear: unix.MOUNT_ATTR_NODIRATIME},
	"nosymfollow": {Set: unix.MOUNT_ATTR_NOSYMFOLLOW},
	"noatime":     {Set: unix.MOUNT_ATTR_NOATIME, Clear: unix.MOUNT_ATTR__ATIME},
	"strictatime": {Set: unix.MOUNT_ATTR_STRICTATIME, Clear: unix.MOUNT_ATTR__ATIME},
	"relatime":    {Set: unix.MOUNT_ATTR_RELATIME, Clear: unix.MOUNT_ATTR__ATIME},
}

// filesystemOptions are passed on to mount(8). Others could name another device, skip the journal or steer
// mount itself.
var filesystemOptions = []string{
	"acl", "allocsize", "async", "auto_da_alloc", "barrier", "commit", "data", "dirsync", "discard", "errors", "grpid",
	"inode32", "inode64", "largeio", "lazytime", "logbsize", "logbufs", "nodelalloc", "nodiscard", "nolazytime", "nouuid",
	"sync", "user_xattr",
}

var plainValue = regexp.MustCompile(`^[A-Za-z0-9_-]*$`)

// parseFlags splits a target's flags into those of the mount and those of the filesystem.
func parseFlags(s hostvol.Storage, target hostvol.Target) (attrs attributes, options []string, err error) {
	attrs = mountFlags["nodev"]
	if s.Raw() {
		attrs = mountFlags["dev"]
	}
	for flag := range strings.SplitSeq(strings.Join(target.Flags, ","), ",") {
		flag = strings.TrimSpace(flag)
		name, value, _ := strings.Cut(flag, "=")
		if change, known := mountFlags[flag]; known || flag == "" {
			attrs = attrs.then(change)
			continue
		}
		if s.Filesystem == "" || !slices.Contains(filesystemOptions, name) || !plainValue.MatchString(value) {
			// CSI lets a flag's value be a secret, so only its name is told.
			return attrs, nil, hostvol.ErrInvalid.Errorf("mount flag %q is not supported here: any volume takes ro, noexec, nosuid, dev, noatime and their like; a filesystem of its own also takes %s",
				name, strings.Join(filesystemOptions, ", "))
		}
		options = append(options, flag)
	}
	if target.ReadOnly {
		attrs = attrs.then(mountFlags["ro"])
	}
	return attrs, options, nil
}

// apply changes a mount that is not yet attached, so that it is born so in every namespace: a remount
// would not reach the host's. It also cuts the mount off from its source's propagation.
func (a attributes) apply(tree int) error {
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: a.Set, Attr_clr: a.Clear, Propagation: unix.MS_PRIVATE})
}

// fresh takes from a copy of one target's mount what that target had asked for.
var fresh = attributes{Clear: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC |
	unix.MOUNT_ATTR_NODIRATIME | unix.MOUNT_ATTR__ATIME}
