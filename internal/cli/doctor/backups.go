package doctor

import (
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
)

// repository reports the result of probing the backup repository, if the driver has one.
func (r *Report) repository(found *adminpb.Repository) {
	switch {
	case found.GetLocation() == "":
		r.addf(Note, "backups", "there is no repository, so no volume can be backed up: give --backup-repository and --backup-password-file")
		return
	case found.GetResticError() != "":
		r.addf(Fail, "restic", "%s", found.GetResticError())
		return
	}
	r.addf(OK, "restic", "version %s", found.GetResticVersion())
	switch {
	case found.GetError() != "":
		r.addf(Fail, "backups", "%s", found.GetError())
	case len(found.GetOnDisks()) > 0:
		r.addf(Note, "backups", "the repository %s would be lost together with the volumes on disk %s, and so does not protect them: mount its own disk there, or give another --backup-repository; backups: %d",
			found.GetLocation(), strings.Join(found.GetOnDisks(), ", "), found.GetBackups())
	case found.GetExists():
		r.addf(OK, "backups", "the repository %s opens; backups: %d", found.GetLocation(), found.GetBackups())
	default:
		r.addf(OK, "backups", "no repository yet at %s: the first backup makes it", found.GetLocation())
	}
}
