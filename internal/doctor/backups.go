package doctor

import (
	"github.com/hostpath-csi/hostpath-csi/internal/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/restic"
)

// repository judges what a probe has found. A driver of an earlier release tells of none.
func (r *Report) repository(found *adminpb.Repository) {
	switch {
	case found.GetLocation() == "":
		r.addf(Note, "backups", "there is no repository, so no volume can be backed up: give --backup-repository and --backup-password-file")
		return
	case found.GetResticError() != "":
		r.addf(Fail, "restic", "%s", found.GetResticError())
		return
	}
	if version := found.GetResticVersion(); restic.IsBefore(version, restic.FullVersion) {
		r.addf(Note, "restic", "version %s drops ACLs when it restores onto XFS what was on another filesystem: install %s or later", version, restic.FullVersion)
	} else {
		r.addf(OK, "restic", "version %s", version)
	}
	switch {
	case found.GetError() != "":
		r.addf(Fail, "backups", "%s", found.GetError())
	case found.GetExists():
		r.addf(OK, "backups", "the repository %s opens; backups: %d", found.GetLocation(), found.GetBackups())
	default:
		r.addf(OK, "backups", "no repository yet at %s: the first backup makes it", found.GetLocation())
	}
}
