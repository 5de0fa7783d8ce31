package restic

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// restic's exit codes, from its manual. Any but 0 is a failure.
const (
	exitIncomplete    = 3
	exitNoRepository  = 10
	exitLocked        = 11
	exitWrongPassword = 12
)

// These mark failures that a caller can do something about.
var (
	ErrNoRepository = errors.New("there is no repository")
	ErrLocked       = errors.New("the repository is locked")
	ErrDamaged      = errors.New("damaged")
	ErrPartialList  = errors.New("a snapshot cannot be read")
)

var (
	errCannotLock = volume.ErrPrecondition.Errorf("the repository's locks cannot be changed: see that the node may write to it")
	errLabel      = errors.New("an SELinux label cannot be changed")
)

var errNoProgram = volume.ErrPrecondition.Errorf("restic is not on the driver's PATH: install version %s or later", leastVersion)

// shutOut matches the failures of access that restic does not retry: the repository does not open, the connection to an
// SFTP server has ended, or a read is forbidden.
var shutOut = regexp.MustCompile(`unable to open (repository at|config file)|\) failed: ssh command exited|^Load\(.*\) failed: .*(permission denied|Access Denied)`)

// lockFailure matches a failure to write, read or remove a lock.
var lockFailure = regexp.MustCompile(`^(Save|Load|Remove)\(<lock/|unable to create lock in backend|invalid lock file`)

// restic repeats a request that fails for 15 minutes. A repository that does not open within openingPatience is taken for
// out of reach. Later failures are left to restic for as long as the run makes progress.
const openingPatience = 10 * time.Second

const (
	mostLineBytes = 64 << 10
	mostKeptLines = 4
	mostQuoted    = 400
)

// lineWriter gives take each whole line, or the start of a very long one.
type lineWriter struct {
	take func(line []byte)
	line []byte
}

func (w *lineWriter) Write(data []byte) (int, error) {
	for piece := range bytes.Lines(data) {
		if w.line = append(w.line, piece[:min(len(piece), mostLineBytes-len(w.line))]...); piece[len(piece)-1] == '\n' {
			w.take(w.line)
			w.line = w.line[:0]
		}
	}
	return len(data), nil
}

// complaints collects what restic writes to its standard error.
type complaints struct {
	secrets  secrets
	location string
	giveUp   context.CancelCauseFunc
	// followsSuccess is that of the invocation. mayDropLock, if set, tells whether the run could do without a lock.
	followsSuccess bool
	mayDropLock    func() bool

	lastRetry atomic.Pointer[string] // a request that is being repeated, with its failure

	first  []string
	last   string
	isFull bool
	// isShutOut says that restic could not get at the repository, which is no evidence about what that holds.
	isShutOut bool
	// restic exits with 0 although it could not read an attribute, the list of snapshots, or one snapshot of that list.
	lacksAttribute, lacksList, lacksSnapshot bool
	// restic also exits with 0 although the repository has refused to remove a file.
	wasRefused     bool
	hasLockFailure bool
	hasLabelError  bool
	failing        *time.Timer // runs from a failure to open the repository until a success
}

// take reads a line, which since restic 0.18 may be JSON.
func (c *complaints) take(line []byte) {
	var message struct {
		Message, Item string
		Error         struct{ Message string }
	}
	text := string(line)
	if json.Unmarshal(line, &message) == nil {
		if text = cmp.Or(message.Message, message.Error.Message); !strings.Contains(text, message.Item) {
			text = message.Item + ": " + text
		}
	}
	if strings.HasPrefix(text, "unable to open cache") {
		return // restic goes on without it.
	}
	c.isFull = c.isFull || strings.Contains(text, unix.ENOSPC.Error()) || strings.Contains(text, unix.EDQUOT.Error())
	c.wasRefused = c.wasRefused || strings.HasPrefix(text, "unable to remove ")
	c.hasLockFailure = c.hasLockFailure || lockFailure.MatchString(text)
	c.hasLabelError = c.hasLabelError || strings.Contains(text, " "+selinuxLabel+":")
	c.isShutOut = c.isShutOut || shutOut.MatchString(text)
	c.lacksAttribute = c.lacksAttribute || strings.HasPrefix(text, "can not obtain extended attribute")
	c.lacksList = c.lacksList || strings.HasPrefix(text, "could not load snapshots")
	c.lacksSnapshot = c.lacksSnapshot || strings.HasPrefix(text, `Ignoring "`)
	text = strings.Join(strings.Fields(strings.TrimPrefix(c.secrets.redact(text), "Fatal: ")), " ")
	request, rest, isRetried := strings.Cut(text, " returned error, retrying after ")
	if isRetried {
		_, cause, _ := strings.Cut(rest, ": ")
		text = request + ": " + cause
	}
	text = strings.ToValidUTF8(text[:min(len(text), mostQuoted)], "")
	if isRetried {
		c.lastRetry.Store(&text)
	}
	switch {
	case strings.Contains(text, " operation successful after "):
		c.lastRetry.Store(nil)
		c.stop()
	case isRetried && c.cannotLock():
		c.giveUp(errCannotLock)
	case isRetried && strings.HasPrefix(request, "Save(<lock/") && strings.Contains(text, unix.EROFS.Error()):
		c.giveUp(volume.ErrPrecondition.Errorf("the repository %s is read-only: mount it for writing", c.location))
	case c.isFull && !c.cannotLock():
		c.last = text
		c.giveUp(fullError(text)) // restic would go on in vain, and can hang.
	case isRetried && strings.Contains(request, "<config/") && strings.Contains(text, "bucket does not exist"):
		c.giveUp(c.explain(exitNoRepository)) // restic would go on trying, though its init makes the bucket.
	case isRetried && c.failing == nil && strings.Contains(request, "<config/") && !c.followsSuccess:
		failure := c.unserved(text)
		c.failing = time.AfterFunc(openingPatience, func() { c.giveUp(failure) })
	case isRetried, text == "":
	case len(c.first) < mostKeptLines:
		c.first = append(c.first, text)
	default:
		c.last = text
	}
}

func (c *complaints) isRetryingSave() bool {
	retry := c.lastRetry.Load()
	return retry != nil && strings.HasPrefix(*retry, "Save(")
}

func (c *complaints) cannotLock() bool {
	return c.hasLockFailure && c.mayDropLock != nil && c.mayDropLock()
}

// stall returns the error of a run that has made no progress for some time. Any goroutine may call it.
func (c *complaints) stall(idle time.Duration) error {
	cause := fmt.Sprint("restic has made no progress for ", idle)
	if retry := c.lastRetry.Load(); retry != nil {
		cause += "; " + *retry
	}
	return c.unserved(cause)
}

func (c *complaints) stop() {
	if c.failing != nil {
		c.failing.Stop()
		c.failing = nil
	}
}

func (c *complaints) unserved(cause string) error {
	settings := "its address and credentials"
	if strings.HasPrefix(c.location, "sftp:") {
		// restic can end before it has passed on ssh's message, so the cause may not name these.
		settings = "its address, that it accepts the node's SSH key, and that the node knows the server's host key"
	}
	return volume.ErrUnavailable.Errorf("the repository %s keeps failing (%s): see that it can be reached and has room, and check %s", c.location, cause, settings)
}

// explain returns the error for an exit code, which is negative for a signal, or nil for a full success.
func (c *complaints) explain(code int) error {
	said := strings.Join(slices.DeleteFunc(append(c.first, c.last), func(line string) bool { return line == "" }), "; ")
	switch {
	case code < 0:
		return errMemory
	case code == exitNoRepository:
		return volume.ErrPrecondition.Errorf("%w at %s", ErrNoRepository, c.location)
	case code == exitLocked:
		return volume.ErrUnavailable.Errorf("%w (%s): try again; the lock of a node that has died goes after 30 minutes", ErrLocked, said)
	case code == exitWrongPassword:
		return volume.ErrPrecondition.Errorf("the password is wrong for the repository %s: put the right one in --backup-password-file", c.location)
	case code != 0 && c.cannotLock():
		return errCannotLock
	case c.isFull && code != 0:
		return fullError(said)
	case c.wasRefused:
		return volume.ErrPrecondition.Errorf("the repository %s refuses to remove files (%s): let the node delete there, or wait until the store's object lock has ended", c.location, said)
	case c.hasLabelError && code != 0:
		return fmt.Errorf("%w (%s)", errLabel, said)
	case code == exitIncomplete, c.lacksAttribute:
		return fmt.Errorf("restic could not read all of it (%s): look for the cause in the kernel's log", said)
	case c.lacksList, code != 0 && (c.isShutOut || c.isRetryingSave()):
		return c.unserved(said)
	case c.lacksSnapshot && code == 0, strings.Contains(said, "Error loading snapshot"):
		return fmt.Errorf("%w (%s): run \"hostpath-csi backup check\"", ErrPartialList, said)
	case code == 0:
		return nil
	}
	return fmt.Errorf("restic failed with exit code %d (%s)", code, said)
}

// fullError says that something which restic wrote to is full. Only the caller knows what that can be.
type fullError string

func (e fullError) Error() string { return "restic found no room (" + string(e) + ")" }
func (fullError) Unwrap() error   { return unix.ENOSPC }
